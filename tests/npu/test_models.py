"""Whole models and stock layers on the npu, against the CPU."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_npu  # noqa: F401

EXAMPLE = Path(__file__).parents[2] / "examples" / "smollm2" / "on_npu.py"
BATCH = {
    "input_ids": torch.arange(36).view(3, 12) * 7 % 60 + 3,
    "attention_mask": (torch.arange(12) >= torch.tensor([[0], [5], [9]])).long(),
}


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(EXAMPLE)


@pytest.fixture
def llama(example):
    transformers = example["transformers"]
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.15, pad_token_id=0)
    return transformers.LlamaForCausalLM(config).eval()


def test_a_llama_writes_the_cpus_tokens(example, llama):
    assert example["check_tokens"](llama, BATCH, 4).shape == (3, 16)


def test_flash_attention_is_as_exact_as_sdpa(example, llama):
    assert all(example["check_flash_attention"](llama, BATCH).values())


@pytest.mark.parametrize(
    "attention",
    ["sdpa", *(pytest.param(x, marks=pytest.mark.slow) for x in ("eager", "flash_attention_2"))],
)
def test_a_llama_learns_with_dropout_and_checkpoints(example, llama, attention):
    assert len(example["check_fine_tuning"](llama, BATCH, attention, 6)) == 6


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True, "scale": 0.3}, {"attn_mask": torch.ones(64, 64).triu().bool()}],
    ids=["plain", "causal", "masked"],
)
def test_attention_takes_the_cpus_fused_kernel(options):
    def run(device):
        inputs = [x.detach().to(device).requires_grad_() for x in (query, key, value)]
        given = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
        y = F.scaled_dot_product_attention(*inputs, **given, enable_gqa=True)
        return y.grad_fn.name(), [y, *torch.autograd.grad(y.square().sum(), inputs)]

    query, (key, value) = torch.randn(2, 4, 64, 8), torch.randn(2, 2, 2, 64, 8)
    (step, actual), (_, expected) = run("npu"), run("cpu")
    assert "Flash" in step
    assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@torch.no_grad()
def test_an_encoder_takes_a_padding_mask():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 0], [0, 0, 1]]).bool()
    actual = copy.deepcopy(model).npu()(x.npu(), src_key_padding_mask=padding.npu())
    assert_close(actual.cpu()[~padding], model(x, src_key_padding_mask=padding)[~padding])


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 1.0])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_take_the_cpus_path(kind, dropout, is_packed):
    def run(device):
        model, given = copy.deepcopy(layers).to(device), x.to(device)
        if is_packed:
            given = nn.utils.rnn.pack_padded_sequence(given, [25, 9], batch_first=True)
        y, state = model(given, (h.to(device),) * 2 if kind is nn.LSTM else h.to(device))
        y = y[0] if is_packed else y
        assert y.device.type == device
        (y.square().sum() + state[-1].sum()).backward()
        return y, state, [p.grad for p in model.parameters()], model.eval()(given)[1]

    layers = kind(3, 4, 2, batch_first=True, dropout=dropout, bidirectional=True)
    x, h = torch.randn(2, 25, 3), torch.randn(4, 2, 4)
    assert_close(run("npu"), run("cpu"), rtol=0, atol=0, check_device=False)


def test_dropout_between_recurrent_layers_leaves_the_cpus_sequence_alone():
    layers, x = nn.LSTM(3, 16, 2, dropout=0.5).npu(), torch.ones(40, 1, 3).npu()
    before = torch.get_rng_state()
    assert not torch.equal(layers(x)[0], layers(x)[0]) and torch.equal(
        torch.get_rng_state(), before
    )
