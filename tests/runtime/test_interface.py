"""Each way to call a kernel accepts the same arguments, in a first call and in a repeated one."""

import pytest
import torch

import pypto
from pypto import DT_INT32, DYNAMIC, STATIC, Tensor
from pypto.error import FeError

n = pypto.frontend.dynamic("n")
Rows = Tensor([DYNAMIC, ...])

everywhere = pytest.mark.parametrize("backend", ["interpreter", "cpu", "gpu"], indirect=True)


def jit(body):
    return pypto.jit(body)


def debugged(body):
    def call(*tensors):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYPTO_DEBUG", "1")
            kernel(*tensors)

    kernel = pypto.jit(body)
    return call


def inlined(body, mark=pypto.jit):
    callee = mark(body)

    @pypto.jit
    def caller(a: Rows, b: Rows):
        callee(a, out=b)

    return caller


def marked(body):
    return inlined(body, pypto.frontend.function)


def recorded(body):
    def call(*tensors):
        pypto.runtime._device_run_once_data_from_host(*map(pypto.from_torch, tensors))

    parameters = [Tensor([n, 4]), Tensor([n, 4])]
    for _ in range(2):  # a declaration can serve several recordings
        with pypto.function("copy_rows", *parameters):
            body(*parameters)
    return call


def copy_rows(x: Tensor([n, 4]), out: Tensor([n, 4])):
    for i in pypto.loop(n):
        out[i:, :] = x[i : i + 1, :]


def accepts_equal_sizes_only(call):
    for rows, others in (5, 3), (5, 5), (2, 2), (2, 3), (3, 2), (7, 7):
        x, out = torch.rand(rows, 4), torch.zeros(others, 4)
        if rows == others:
            call(x, out)
            assert torch.equal(out, x)
        else:
            with pytest.raises(FeError, match=f"= {rows} and .* = {others} differ.*axis 'n'"):
                call(x, out)


@pytest.mark.parametrize("way", [jit, debugged, inlined, marked, recorded])
def test_axes_of_one_name_must_agree(way):
    accepts_equal_sizes_only(way(copy_rows))


@everywhere
def test_each_back_end_compares_named_axes(backend):
    accepts_equal_sizes_only(pypto.jit(copy_rows))


@pytest.mark.parametrize("way", [jit, debugged, marked])
def test_a_name_that_no_annotation_binds_is_refused(way):
    def body(x: Rows, out: Rows):
        for i in pypto.loop(n + 0):
            out[i:, :] = x[i : i + 1, :]

    with pytest.raises(FeError, match=r"(?s)'n' has no size.*pypto.loop\(n \+ 0\)"):
        way(body)(torch.ones(2, 4), torch.zeros(2, 4))


def test_a_plain_symbol_of_the_same_name_still_reads_as_zero():
    @pypto.jit
    def kernel(out: Tensor([1], DT_INT32)):
        out[0] = pypto.SymbolicScalar("n") + 1

    kernel(out := torch.zeros(1, dtype=torch.int32))
    assert out.item() == 1


def test_a_callee_binds_its_own_names_for_each_call():
    @pypto.frontend.function
    def rows(x: Tensor([n, 4])):
        return x.shape[0]

    @pypto.frontend.function
    def reads_the_name(x: Tensor([n, 4]), out, k):
        out[k] = n

    @pypto.jit
    def unnamed(x: Rows, out: Tensor([2], DT_INT32)):
        reads_the_name(x, out, 0)
        reads_the_name(x[0:2, :], out, 1)

    @pypto.jit
    def named(x: Tensor([n, 4]), out: Tensor([2], DT_INT32), is_ambiguous):
        out[0], out[1] = n, rows(x[0:2, :])
        if is_ambiguous:
            reads_the_name(x[0:2, :], out, 1)

    for kernel, others in (unnamed, ()), (named, (False,)):
        kernel(torch.zeros(5, 4), out := torch.zeros(2, dtype=torch.int32), *others)
        assert out.tolist() == [5, 2]
    with pytest.raises(FeError, match="axis 'n'"):
        named(torch.zeros(5, 4), out, True)


@pytest.mark.parametrize("first", [STATIC, DYNAMIC, n])
def test_only_a_vector_may_have_more_axes_than_its_annotation(first):
    @pypto.jit
    def kernel(x: Tensor([first, STATIC])):
        pass

    for shape in (3, 8), (1, 1, 8), (1, 1, 8), (1, 1, 1, 8):
        kernel(torch.zeros(shape))
    for shape in (2, 1, 8), (1, 2, 8), (2, 5, 8), (1, 1, 2, 8):
        with pytest.raises(FeError, match="reshape the argument"):
            kernel(torch.zeros(shape))


def test_an_inlined_call_refuses_extra_axes_too():
    def body(x: Tensor([DYNAMIC, STATIC]), out: Rows):
        pass

    with pytest.raises(FeError, match="does not match the shape"):
        marked(body)(torch.zeros(2, 5, 8), torch.zeros(1))


def test_an_annotation_that_fails_is_an_error_only_if_it_gets_a_tensor():
    @pypto.jit
    def kernel(x: Tensor(), bias: "torch.TensorLike | None" = None, y: "Missing" = None):  # noqa: F821
        x[:] = x + 1.0

    kernel(x := torch.zeros(2))
    assert x.tolist() == [1, 1]
    with pytest.raises(FeError, match=r"annotation of parameter 'y' failed.*Missing"):
        kernel(x, None, x)
