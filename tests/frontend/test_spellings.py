"""The same program, however its file is saved, its things are named and its integers are typed."""

import json
import runpy

import numpy as np
import pytest
import torch
from forms import FORMS, run
from torch.testing import assert_close

import pypto
from pypto import DT_FP32, Tensor

PROGRAM = """\
import pypto


def step(total, row):
    return total + row


@pypto.jit
def kernel(x: pypto.Tensor(), out: pypto.Tensor(), fails=False):
    total, twice = pypto.zeros(1), lambda t: t * 2.0
    for i in pypto.loop(4):
        if i != 1:  # a comment
            total = step(total, twice(x[i : i + 1]))
    out[:] = total if not fails else total @ x
"""
FOREIGN = PROGRAM.replace("total", "总和").replace("step", "étape").replace("comment", "注释 💥")


@pytest.mark.parametrize(
    "contents",
    [
        PROGRAM.replace("\n", "\r\n").encode(),
        PROGRAM.replace("\n", "\r").encode(),
        PROGRAM.replace("    ", "\t").encode(),
        PROGRAM.replace("\n\n\n", "\n\f\n").rstrip().encode(),
        PROGRAM.encode("utf-8-sig"),
        FOREIGN.encode(),
        ("# coding: gb18030\n" + FOREIGN).encode("gb18030"),
    ],
    ids=["CRLF", "CR", "tabs", "form feeds", "BOM", "non-ASCII", "declared encoding"],
)
def test_a_source_file_may_be_saved_in_any_way(tmp_path, contents):
    (path := tmp_path / "my 内核's.py").write_bytes(contents)
    kernel, x, out = runpy.run_path(str(path))["kernel"], torch.arange(4.0), torch.empty(1)
    kernel(x, out)
    assert out.item() == 10
    with pytest.raises(pypto.error.PyptoError) as caught:
        kernel(x, out, fails=True)
    line, marker = str(caught.value).splitlines()[-2:]
    assert line[marker.index("^") :] in ("total @ x", "总和 @ x")


@pytest.mark.parametrize("name", ["a\"b'c\\", "../../up/x", "two\nlines", "%0 @f; {x}", "核 \0"])
def test_names_stay_text(backend, name, tmp_path, monkeypatch):
    monkeypatch.setenv("TILE_FWK_OUTPUT_DIR", str(tmp_path / "a" / "b"))
    x = torch.arange(4.0)

    def body(x: Tensor[[pypto.DYNAMIC], DT_FP32, name]):
        pypto.set_semantic_label(name)
        local = pypto.tensor([1], DT_FP32, name)
        for i in pypto.loop(x.shape[0] + pypto.SymbolicScalar(name), name=name, idx_name=name):
            local[:] = local + x[i : i + 1]
            x[i:] = local

    body.__name__ = name
    pypto.jit(body, runtime_options={"run_mode": pypto.RunMode.SIM})(x)
    with pypto.function(name, wrapped := pypto.from_torch(x, name, dynamic_axis=[0])):
        body(wrapped)
    pypto.runtime._device_run_once_data_from_host(wrapped)
    assert x.tolist() == [0, 1, 4, 10]
    (trace,) = (path for path in tmp_path.rglob("*") if path.is_file())
    assert json.loads(trace.read_text())["traceEvents"][0]["name"] == name


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("n", "sizes"), [(np.int64, tuple), (np.int32, torch.Size), (np.uint8, np.array)]
)
def test_numpy_integers_and_any_sequence_serve_as_ints_and_lists(form, n, sizes):
    def s(*values):
        return sizes([n(value) for value in values])

    def body(x, out):
        pypto.set_vec_tile_shapes(n(2), n(8))
        pypto.set_cube_tile_shapes(s(16, 16), s(16, 16), s(16, 16))
        pypto.set_matrix_size(s(1, 2, 3))
        pypto.set_pass_options(vec_nbuffer_setting={n(1): n(2)}, sg_set_scope=n(1))
        local = pypto.tensor(s(4, 8), DT_FP32)
        for i, k in pypto.loop_unroll(n(0), n(4), n(1), unroll_list=s(2)):
            if pypto.cond(n(0) <= i):
                local[i * n(1) :, n(0) :] = x[i : i + k, : n(8)] * n(2)
        t = pypto.view(local, s(4, 8), s(0, 0), valid_shape=s(4, 8))
        t = pypto.reshape(t, s(8, 4), valid_shape=s(8, 4)).reshape(s(4, 8), inplace=True)
        t = pypto.concat((t.permute(s(1, 0)).transpose(n(0), n(1)), pypto.ones(s(1, 8))), n(0))
        t = t + pypto.full(s(5, 1), n(3), DT_FP32) + pypto.cast(pypto.arange(n(8)), DT_FP32)
        t = t + t.var(s(0), keepdim=True) + t[n(1)].unsqueeze(n(0)).expand_clone(s(5, 8))
        t = t.triu(n(1)).pad(s(0, 1)).topk(n(8), n(1))[0] + pypto.zeros(n(8)).sum(n(0))
        pypto.assemble(t, s(0, 0), out)

    x, out = torch.randn(4, 8), torch.empty(5, 8)
    with pypto.options():
        run(form, body, x, out)
    t = torch.cat([2 * x, torch.ones(1, 8)]) + 3 + torch.arange(8)
    t = torch.nn.functional.pad((t + t.var(0) + t[1]).triu(1), (0, 1))
    assert_close(out, t.topk(8).values)


def test_they_serve_in_annotations_and_in_from_torch_too():
    @pypto.jit
    def kernel(
        x: Tensor(torch.Size([2, 3]), DT_FP32), out: Tensor[torch.Size([2, 3])], n: np.int64
    ):
        out[:] = x * n

    @pypto.jit
    def other(x: Tensor[(np.int64(-1), np.int32(3))]):
        x[0:, :] = x[1:2]

    x, out = torch.randn(2, 3), torch.empty(2, 3)
    kernel(x, out, np.int64(2))
    other(out)
    assert_close(out, 2 * x[[1, 1]])
    for axes in (0,), np.array([0]), np.array([0, 1]):
        assert not pypto.from_torch(x, dynamic_axis=axes).shape[0].is_concrete()
    assert pypto.Element(pypto.DT_INT32, np.int64(3)).value == 3
