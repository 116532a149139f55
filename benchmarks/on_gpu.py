"""Verify the workloads at a GPU's sizes, and time them against eager PyTorch and torch.compile."""

import argparse
import dataclasses
import json
import math
import os
import runpy
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

WORKLOADS = Path(__file__).parent / "workloads"
sys.path.insert(0, str(WORKLOADS))
from common import Case, verify, verify_peer  # noqa: E402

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
    "more/cross_entropy": (4096, 32000),
    "more/embedding_bag": (16384, 8, 131072, 1024),
    "more/recorded_norm": (65536, 768),
    "more/recurrent_decode": (64, 4, 32, 128),
    "more/window_attention": ([4096, 1333, 77, 2614] * 4, 16, 64),
    "more/grouped_experts": (32, 2048, 768, 4096),
}
ROUNDS, TURN_SECONDS = 7, 0.01
COMPILE_SECONDS = 240  # after which torch.compile is left out, so that a run has an end
HEADER = "workload          class      cold s   ours ms  eager ms   best ms  /eager   /best"
ROW = (
    "{name:18}{kind:10}{cold_s:7.2f}{ours_ms:10.4f}{eager_ms:10.4f}{best_ms:10.4f}"
    "{over_eager:8.2f}{over_best:8.2f}  {rate:.2f} {unit}, best peer: {best}{missing}"
)


def make(name: str, device: str, small: bool = False) -> Case:
    build = runpy.run_path(str(WORKLOADS / f"{name}.py"))["make"]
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


def seconds(call: Callable[[], object], count: int) -> float:
    """For each of `count` calls in a row, so that launching overlaps running, as in a model."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - start) / count


def median_times(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Milliseconds per call, taking turns."""
    counts = {name: math.ceil(TURN_SECONDS / seconds(call, 1)) for name, call in contenders.items()}
    turns = [
        {name: seconds(call, counts[name]) for name, call in contenders.items()}
        for _ in range(rounds)
    ]
    return {name: 1e3 * statistics.median(turn[name] for turn in turns) for name in contenders}


def measure(case: Case, compile_peer: bool, rounds: int) -> dict[str, Any]:
    cold, peers = verify(case), dict(case.eager)
    if compile_peer:
        torch.compiler.reset()
        peers["torch.compile"] = torch.compile(case.fusable, dynamic=False, fullgraph=True)
    for name, peer in list(peers.items()):
        try:
            verify_peer(case, name, peer)
        except Exception as error:  # no fault of ours, and the row says that it is missing
            print(f"the peer {name!r} failed: {str(error)[:300]}", file=sys.stderr)
            del peers[name]
    missing = [name for name in (*case.eager, "torch.compile") if name not in peers]
    times = median_times({"ours": case.run, **peers}, rounds)
    verify(case)  # again, by the path of repeated calls
    ours, best = times.pop("ours"), min(times, key=times.__getitem__)
    eager = min((times[name] for name in case.eager if name in times), default=math.nan)
    return {
        "kind": case.kind,
        "cold_s": cold,
        "ours_ms": ours,
        "eager_ms": eager,
        "best_ms": times[best],
        "best": best,
        "peers_ms": times,
        "over_eager": eager / ours,
        "over_best": times[best] / ours,
        "rate": (case.flops or case.bytes_moved) / ours / 1e9,
        "unit": "TFLOP/s" if case.flops else "TB/s",
        "missing": f" (without {', '.join(missing)})" if missing else "",
    }


def main() -> int:
    known = {Path(name).name: name for name in SIZES}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="workloads to run (default: all)")
    add("--no-compile-peer", action="store_true", help="leave out torch.compile")
    add("--json", type=Path, help="also write the results to this file")
    add("--rehearse", action="store_true", help="try this script in Triton's interpreter")
    args = parser.parse_args()
    if not known.keys() >= set(args.names):
        parser.error(f"the workloads are: {', '.join(known)}")
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU")
    os.environ.update(PYPTO_BACKEND="gpu", **{"TRITON_INTERPRET": "1"} if args.rehearse else {})
    print("A rehearsal: times mean nothing" if args.rehearse else torch.cuda.get_device_name())
    print(HEADER)
    rows, failures, deadline = [], [], time.monotonic() + COMPILE_SECONDS
    for name in args.names or known:
        torch.manual_seed(0)
        try:
            case = make(known[name], "cpu" if args.rehearse else "cuda", small=args.rehearse)
            compiles = not args.no_compile_peer and time.monotonic() < deadline
            rows.append({"name": name, **measure(case, compiles, 1 if args.rehearse else ROUNDS)})
            print(ROW.format(**rows[-1]), flush=True)
        except Exception:
            traceback.print_exc()
            failures.append(name)
    for kind in dict.fromkeys(row["kind"] for row in rows):
        eager, best = (
            statistics.geometric_mean(row[key] for row in rows if row["kind"] == kind)
            for key in ("over_eager", "over_best")
        )
        print(f"{kind:18}{'geometric mean':47}{eager:8.2f}{best:8.2f}")
    for name in failures:
        print("FAILED", name)
    if args.json:
        args.json.write_text(json.dumps({"workloads": rows, "failures": failures}, indent=2) + "\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
