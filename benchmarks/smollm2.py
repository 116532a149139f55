"""Transformers' SmolLM2 in BF16, as it comes and with the kernels of `examples/smollm2`."""

import copy
import functools

import torch
import transformers

from benchmarks.harness import loading, machine, timing
from benchmarks.harness.table import Table

PREFILLS = [(1, 16), (1, 128), (1, 512), (1, 2048), (4, 128)]  # batch and tokens
DECODES = [(1, 32), (1, 512), (8, 128)]  # batch and context
STEPS = 16


def prefill(model, tokens):
    return model(tokens, logits_to_keep=1).cache


def decode(model, cache, token):
    for _ in range(STEPS):
        model(token, cache=cache)
    cache.crop(-STEPS)


def row(table, title, calls, count):
    for call in calls.values():
        call()
    found = timing.by_turns(calls, rounds=5, turn_ms=300, before=timing.rest)
    stock, ours = (count / milliseconds * 1e3 for milliseconds in timing.medians(found))
    table.row(title, stock, ours, ours / stock)


def verify(models, tokens):
    """Ours must be about as near to the FP32 model as the stock one is."""
    exact = copy.deepcopy(models["stock"]).float()(tokens).logits
    stock, ours = (torch.dist(model(tokens).logits.float(), exact) for model in models.values())
    print(f"Our error in the logits is {ours / stock:.2f} of the stock model's.\n")
    assert ours < 1.5 * stock


def load():
    loading.example("smollm2/operators")
    example = loading.example("smollm2/patch")
    stock = transformers.AutoModelForCausalLM.from_pretrained(example.MODEL, dtype=torch.bfloat16)
    return {"stock": stock, "ours": example.patched(stock)}


@torch.inference_mode()
def compare(models):
    vocabulary = models["stock"].config.vocab_size
    verify(models, torch.randint(vocabulary, (2, 40)))
    table = Table({"tokens a second": 26, "stock": ".1f", "ours": ".1f", "ratio": ".2f"})
    for batch, length in DECODES:
        tokens = torch.randint(vocabulary, (batch, length))
        calls = {
            name: functools.partial(decode, model, prefill(model, tokens), tokens[:, :1])
            for name, model in models.items()
        }
        row(table, f"decode {batch} after {length}", calls, batch * STEPS)
    for batch, length in PREFILLS:
        tokens = torch.randint(vocabulary, (batch, length))
        calls = {name: functools.partial(prefill, model, tokens) for name, model in models.items()}
        row(table, f"prefill {batch} x {length}", calls, batch * length)


if __name__ == "__main__":
    machine.prepare(threads=2)
    compare(load())
