"""Operators and a model on the npu device against the same calls on the CPU, timed in turns.

The model is SmolLM2, which this fetches from the Hugging Face hub.
"""

import argparse
import copy
import functools

import torch

import torch_npu  # noqa: F401
from benchmarks.harness import machine, timing
from benchmarks.harness.table import Table

LARGE = (31, 43, 41, 97)
MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16


def cases():
    data, source = torch.randn(LARGE).half(), torch.randn(LARGE).half()
    index = torch.randint(0, 30, LARGE)
    yield "scatter, FP16 [31, 43, 41, 97], dim 0", torch.scatter, (data, 0, index, source)
    yield "scatter of a number, the same", torch.scatter, (data, 0, index, 10)
    yield "gather, the same", torch.gather, (data, 0, index)
    rows, columns = torch.randn(4096, 1024), torch.randint(0, 1024, (4096, 256))
    yield "scatter_add, FP32 [4096, 1024], dim 1", torch.scatter_add, (rows, 1, columns, rows)
    few = torch.randint(0, 4096, (512,))
    yield "index_add, 512 rows of the same", torch.index_add, (rows, 0, few, rows[:512])
    a, b = torch.randn(128, 1024).bfloat16(), torch.randn(1024, 1024).bfloat16()
    yield "linear, BF16 128 x 1024 x 1024", torch.nn.functional.linear, (a, b)
    yield "add, FP32 [8, 8]", torch.add, (torch.randn(8, 8), torch.randn(8, 8))
    cache, step = torch.zeros(1, 8, 2048, 128), torch.ones(1, 8, 1, 128)
    yield (
        "index_copy_, a token into a cache",
        torch.Tensor.index_copy_,
        (cache, 2, few[:1] % 2048, step),
    )
    yield "add, FP32 [4096, 1024]", torch.add, (rows, rows)


def operator_rows():
    for name, function, arguments in cases():
        # Both sides get copies, so that neither has operands that share their memory.
        on_cpu, on_npu = (
            [x.to(device, copy=True) if torch.is_tensor(x) else x for x in arguments]
            for device in ("cpu", "npu")
        )
        torch.testing.assert_close(function(*on_npu).cpu(), function(*on_cpu), rtol=0.02, atol=1e-3)
        yield name, [functools.partial(function, *given) for given in (on_cpu, on_npu)]


def generation(model, tokens):
    prompt, lengths = tokens[:1, :16], {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **lengths)


def training_step(model, tokens):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)

    def step():
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def model_rows():
    import transformers

    def sides(task, dtype, attention):
        options = {"dtype": dtype, "attn_implementation": attention}
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **options)
        return [task(copy.deepcopy(model).to(x), tokens.to(x)) for x in ("cpu", "npu")]

    transformers.logging.disable_progress_bar()
    tokens = torch.randint(100, 40_000, (4, 64))
    for kind, dtype in ("FP32", torch.float32), ("BF16", torch.bfloat16):
        for attention in "eager", "sdpa":
            yield (
                f"SmolLM2, {TOKENS} tokens, {kind}, {attention}",
                sides(generation, dtype, attention),
            )
    yield "SmolLM2, AdamW step on 4 x 64, FP32", sides(training_step, torch.float32, "sdpa")


def main():
    parts = {"operators": (operator_rows, 21), "model": (model_rows, 5)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    machine.prepare()
    table = Table({"": 40, "CPU, ms": ".3f", "npu, ms": ".3f", "ratio": ".2f"})
    for rows, rounds in [parts[only]] if only else parts.values():
        for name, calls in rows():
            for call in calls:
                call()
            cpu, npu = timing.medians(timing.by_turns(dict(enumerate(calls)), rounds=rounds))
            table.row(name, cpu, npu, cpu / npu)


if __name__ == "__main__":
    main()
