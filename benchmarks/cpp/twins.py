"""Times softmax, matmul and paged attention written in C++ against their Python twins.

Both run in this process, in turns, on the same tensors. It needs g++.
"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.harness import loading, machine, timing
from benchmarks.harness.table import Table
from pypto.cpp import INCLUDE_DIR

HERE = Path(__file__).resolve().parent

# What each C++ kernel is recorded for, from the inputs of the workload.
SIZES = {
    "softmax": lambda x: x.shape[1:],
    "matmul_fp32": lambda a, b: b.shape,
    "paged_attention": lambda q, k, v, table, lengths: [q.shape[1], *k.shape, table.shape[1]],
}


def build(path):
    includes = [f"-I{INCLUDE_DIR}", f"-I{loading.EXAMPLES / 'cpp'}"]
    flags = ["-std=c++17", "-shared", "-fPIC", f'-DOPENPTO_PYTHON="{sys.executable}"']
    subprocess.run(["g++", *flags, *includes, HERE / "twins.cpp", "-o", path], check=True)
    return ctypes.CDLL(path)


def words(numbers):
    return (ctypes.c_int64 * len(numbers))(*numbers)


def twin(library, name, case):
    """A function that runs the C++ kernel on the case's tensors."""
    kernel = library.record(name.encode(), words(SIZES[name](*case.inputs)))
    tensors = [*case.inputs, case.outputs[0].tensor]
    data, sizes = words([x.data_ptr() for x in tensors]), words([x.nbytes for x in tensors])

    def run():
        if kernel < 0 or library.run(kernel, data, sizes, torch.get_num_threads()) < 0:
            raise RuntimeError(f"{name} failed in C++")

    return run


def results(case, *runs):
    out = case.outputs[0].tensor
    return [(out.fill_(torch.nan), run(), out.clone())[-1] for run in runs]


def main():
    with tempfile.TemporaryDirectory() as folder:
        library = build(f"{folder}/twins.so")
    machine.prepare()
    times = dict.fromkeys(["Python, ms", "C++, ms", "C++/Python"], ".2f")
    table = Table({"kernel": 16, **times, "same bits": 0})
    for name in SIZES:
        case = loading.workload(name).make(small=False)
        calls = {"Python": case.run, "C++": twin(library, name, case)}
        is_same = torch.equal(*results(case, *calls.values()))
        # The first launch of a turn finds its workers asleep, and the other's still spinning.
        found = timing.by_turns(
            calls, rounds=6, samples=5, before=lambda x, calls=calls: calls[x]()
        )
        python, cpp = timing.medians(found)
        table.row(name, python, cpp, cpp / python, is_same)


if __name__ == "__main__":
    main()
