"""The C++ front end, through a real compiler."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from cpp.spellings import CALLS, INPUTS

import pypto
from benchmarks.cpp import twins
from benchmarks.harness import loading
from pypto.cpp import INCLUDE_DIR

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
STRICT = "-Wall -Wextra -Werror"

_PROGRAM = """
#include <fstream>
#include <functional>
#include <iterator>
#include "tilefwk/tilefwk.h"
using namespace npu::tile_fwk;

int main() {
    %(declarations)s
    using Body = std::function<Tensor(Tensor &)>;
    auto run = [&](const char *file, Tensor out, const Body &body) {
        FUNCTION("f", {%(names)s}, {out}) {
            Tensor t = Neg(a);
            out = body(t);
        }
        std::vector<std::vector<unsigned char>> memory;
        for (const char *name : {%(files)s, file}) {
            std::ifstream in(name);
            using Bytes = std::istreambuf_iterator<char>;
            memory.emplace_back(Bytes(in), Bytes());
        }
        openpto::Kernel::Last().Run({memory.begin(), memory.end()});
        std::ofstream(file) << std::string(memory.back().begin(), memory.back().end());
    };
    %(calls)s
}
"""


def declared(tensor):
    return f"{tensor.dtype.name}, {{{str(tensor.shape)[1:-1]}}}"


def in_python(call):
    """The result's tensor, and its bytes."""
    inputs = {name: pypto.from_torch(x.clone()) for name, x in INPUTS.items()}

    def evaluate():
        return eval(call, {**vars(pypto), **inputs, "t": -inputs["a"]})

    with pypto.function("probe", *inputs.values()):
        result = evaluate()
    out = pypto.tensor(result.shape, result.dtype)
    with pypto.function("f", *inputs.values(), out):
        out[:] = evaluate()
    data = torch.zeros(np.prod(out.shape) * pypto.bytes_of(out.dtype), dtype=torch.uint8)
    pypto.runtime._device_run_once_data_from_host(*inputs.values(), pypto.from_torch(data))
    return out, data.numpy().tobytes()


def test_each_operation_is_its_python_namesake(sh, tmp_path, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    declarations, calls, wanted = [], [], {}
    for name, data in INPUTS.items():
        data.view(torch.uint8).numpy().tofile(tmp_path / name)
        declarations.append(f"Tensor {name}({declared(pypto.from_torch(data))});")
    for k, (call, twin) in enumerate(CALLS.items()):
        out, wanted[call] = in_python(twin)
        (tmp_path / str(k)).write_bytes(bytes(len(wanted[call])))
        calls.append(f'run("{k}", Tensor({declared(out)}), [&](Tensor &t) {{ return {call}; }});')
    parts = {"declarations": "\n".join(declarations), "calls": "\n".join(calls)}
    parts |= {"names": ", ".join(INPUTS), "files": json.dumps(list(INPUTS))[1:-1]}
    (tmp_path / "all.cpp").write_text(_PROGRAM % parts)
    sh("g++", "-std=c++17", f"-I{INCLUDE_DIR}", "all.cpp")
    sh("./a.out")
    got = [(tmp_path / str(k)).read_bytes() for k in range(len(CALLS))]
    assert [call for call, data in zip(CALLS, got) if data != wanted[call]] == []


def test_the_suite_in_cpp(sh, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", STRICT)
    assert "[  PASSED  ]" in sh(HERE / "run", sys.executable, HERE / "front_end.cpp")


def test_a_run_without_a_case_fails(sh, tmp_path):
    (tmp_path / "empty.cpp").write_text("")
    assert "no test case ran" in sh(HERE / "run", sys.executable, "empty.cpp", status=1)


def test_kernels_give_the_bits_of_their_python_twins(sh, tmp_path):
    library = twins.build(tmp_path / "twins.so")
    for name in twins.SIZES:
        case = loading.workload(name).make(small=True)
        assert torch.equal(*twins.results(case, case.run, twins.twin(library, name, case)))
