"""Times softmax, matmul and paged attention written in C++ against their Python twins.

Both run in this process, in turns, on the same tensors. It needs g++.
"""

import ctypes
import importlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from pypto.cpp import INCLUDE_DIR

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "workloads"))

# What each C++ kernel is recorded for, from the inputs of the workload.
SIZES = {
    "softmax": lambda x: x.shape[1:],
    "matmul_fp32": lambda a, b: b.shape,
    "paged_attention": lambda q, k, v, table, lengths: [q.shape[1], *k.shape, table.shape[1]],
}


def build(path):
    includes = [f"-I{INCLUDE_DIR}", f"-I{HERE.parents[1] / 'examples' / 'cpp'}"]
    flags = ["-std=c++17", "-shared", "-fPIC", f'-DOPENPTO_PYTHON="{sys.executable}"']
    subprocess.run(["g++", *flags, *includes, HERE / "twins.cpp", "-o", path], check=True)
    return ctypes.CDLL(path)


def workload(name, small):
    return importlib.import_module(name).make(small)


def words(numbers):
    return (ctypes.c_int64 * len(numbers))(*numbers)


def twin(library, name, case):
    """A function that runs the C++ kernel on the case's tensors, and gives the seconds it took."""
    kernel = library.record(name.encode(), words(SIZES[name](*case.inputs)))
    tensors = [*case.inputs, case.outputs[0].tensor]
    data, sizes = words([x.data_ptr() for x in tensors]), words([x.nbytes for x in tensors])
    library.run.restype = ctypes.c_double

    def run():
        if kernel < 0 or (seconds := library.run(kernel, data, sizes, torch.get_num_threads())) < 0:
            raise RuntimeError(f"{name} failed in C++")
        return seconds

    return run


def results(case, *runs):
    out = case.outputs[0].tensor
    return [(out.fill_(torch.nan), run(), out.clone())[-1] for run in runs]


def timed(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as folder:
        library = build(f"{folder}/twins.so")
    print(f"{'kernel':16} {'Python ms':>10} {'C++ ms':>8} {'C++/Python':>11}  same bits")
    for name in SIZES:
        case = workload(name, small=False)
        in_cpp = twin(library, name, case)
        is_same = torch.equal(*results(case, case.run, in_cpp))
        python, cpp = [], []
        for _ in range(6):
            # The first launch of a turn finds its workers asleep, and the other's still spinning.
            python += [timed(case.run) for _ in range(6)][1:]
            cpp += [in_cpp() for _ in range(6)][1:]
        a, b = statistics.median(python), statistics.median(cpp)
        print(f"{name:16} {a * 1e3:10.2f} {b * 1e3:8.2f} {b / a:11.2f}  {is_same}")


if __name__ == "__main__":
    main()
