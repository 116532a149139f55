"""Verifies workloads at a GPU's sizes, and times them against eager PyTorch and torch.compile."""

import argparse
import dataclasses
import os
import sys
import time

import torch

from benchmarks.harness import comparison, loading, timing
from benchmarks.workloads.common import Case, verify

# Tensors of the memory class are several times an H100's 50 MB cache.
SIZES = {
    "add_rms_norm": (16384, 4096),
    "quant_per_token": (16384, 4096),
    "rope": (16384, 32, 128),
    "softmax": (16384, 2048),
    "swiglu": (16384, 4096),
    "scatter": (32768, 1024, 256),
    "moe_router": (131072, 256, 8),
    "matmul_bf16": (4096, 4096, 4096),
    "matmul_fp32": (4096, 4096, 4096),
    "matmul_int8": (4096, 4096, 4096),
    "matmul_skinny": (8, 8192, 16384),
    "gated_mlp": (4096, 4096, 11264),
    "flash_attention": (32, 4096, 128),
    "paged_attention": [4096, 129, 2580, 1031, 3555, 2048, 600, 1803] * 4,
    "kv_cache_update": (),
    "tiny_add": (),
    "cross_entropy": (4096, 32000),
    "embedding_bag": (16384, 8, 131072, 1024),
    "recorded_norm": (65536, 768),
    "recurrent_decode": (64, 4, 32, 128),
    "window_attention": ([4096, 1333, 77, 2614] * 4, 16, 64),
    "grouped_experts": (32, 2048, 768, 4096),
}
ROUNDS, BATCH_MS = 7, 10
COMPILE_SECONDS = 240  # after which torch.compile is left out, so that a run has an end


def make(name: str, device: str, small: bool = False) -> Case:
    build = loading.workload(name).make
    with torch.device(device):
        case = build(True) if small else build(False, *SIZES[name])

    def reference():
        with torch.device(device):
            return case.reference()

    outputs = case.outputs
    if case.kind in ("matmul", "attention"):
        # Sums are longer, there are more of them, and tensor cores truncate as they add.
        outputs = [dataclasses.replace(x, atol=max(2 * x.atol, 3e-4)) for x in outputs]
    return dataclasses.replace(case, reference=reference, outputs=outputs)


def clock() -> float:
    """It waits for the GPU only between batches, so that launching overlaps running."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def compare(case: Case, compiles: bool, rounds: int) -> comparison.Row:
    first_call, peers = verify(case), comparison.peers(case, compiles=compiles, may_fail=True)
    calls = {"ours": case.run, **peers}
    found = timing.by_turns(calls, rounds=rounds, batch_ms=BATCH_MS, clock=clock)
    verify(case)  # Repeated calls take another path than the first.
    missing = [name for name in (*case.eager, "torch.compile") if name not in peers]
    warning = f" (without {', '.join(missing)})" if missing else ""
    return comparison.row(case, first_call, dict(zip(calls, timing.medians(found))), warning)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads to run (default: all that have sizes)")
    parser.add_argument("--rehearse", action="store_true", help="try this in Triton's interpreter")
    comparison.add_arguments(parser)
    args = parser.parse_args()
    if not SIZES.keys() >= set(args.names):
        parser.error(f"the workloads are: {', '.join(SIZES)}")
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU")
    os.environ.update(PYPTO_BACKEND="gpu", **{"TRITON_INTERPRET": "1"} if args.rehearse else {})
    print("A rehearsal: times mean nothing" if args.rehearse else torch.cuda.get_device_name())
    results, deadline = comparison.Results(), time.monotonic() + COMPILE_SECONDS

    def measure(name: str) -> comparison.Row:
        torch.manual_seed(0)
        case = make(name, "cpu" if args.rehearse else "cuda", small=args.rehearse)
        compiles = not args.no_compile_peer and time.monotonic() < deadline
        return compare(case, compiles, 1 if args.rehearse else ROUNDS)

    comparison.save(comparison.tabulate(results, args.names or SIZES, measure), args.json)
    return results.status()


if __name__ == "__main__":
    sys.exit(main())
