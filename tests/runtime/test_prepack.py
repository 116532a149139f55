"""`pypto.prepack`: any kernel gives the same for a prepacked operand as for its tensor."""

import copy
import functools
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import pypto
from pypto import DT_BF16, DT_FP32, DT_INT32, DYNAMIC, STATIC, Tensor, cast, loop, matmul, view
from pypto.error import FeError, PyptoRtError
from pypto.runtime.kernel import Kernel
from pypto.tools import cli
from pypto.tools.checker import check

BF16, F32, I8, U8 = torch.bfloat16, torch.float32, torch.int8, torch.uint8


def whole_numbers(*shape, dtype=F32, low=-4, high=5):
    """Any order of summation is exact on these."""
    return torch.randint(low, high, shape).to(dtype)


def in_strips(operand):
    """Whether the one copy that the operand holds is in strips."""
    (layout,) = operand._layouts
    return layout is not None


def linear_kernel(b_trans=True, tile_n=32, tile_k=16, rows=STATIC):
    @pypto.jit
    def linear(x: Tensor(), w: Tensor([rows, STATIC]), out: Tensor()):
        (m, k), n = x.shape, out.shape[1]
        for j in loop(0, n, tile_n):
            total = pypto.zeros(m, tile_n, dtype=out.dtype)
            for i in loop(0, k, tile_k):
                order = slice(None, None, 1 if b_trans else -1)
                b = view(w, [tile_n, tile_k][order], [j, i][order])
                total[:] = total + matmul(
                    view(x, [m, tile_k], [0, i]), b, out.dtype, b_trans=b_trans
                )
            out[0:, j:] = total

    return linear


def product(kernel, x, w, columns, dtype=F32):
    kernel(x, w, out := torch.zeros(len(x), columns, dtype=dtype))
    return out


@pytest.mark.parametrize("b_trans", [True, False])
@pytest.mark.parametrize("dtype, n, k", [(F32, 64, 32), (BF16, 37, 35), (I8, 50, 45), (I8, 17, 40)])
def test_a_product_reads_strips_and_gives_the_same(backend, b_trans, dtype, n, k):
    x, w = whole_numbers(3, k, dtype=dtype), whole_numbers(n, k, dtype=dtype)
    kernel, result = linear_kernel(b_trans), torch.int32 if dtype is I8 else F32
    packed = pypto.prepack(w if b_trans else w.T)
    for _ in range(2):
        assert torch.equal(
            product(kernel, x, packed, n, result), (x.float() @ w.float().T).to(result)
        )
    assert in_strips(packed) == (backend == "cpu")
    assert torch.equal(packed.unpack(), w if b_trans else w.T)


@pytest.mark.parametrize("m", [1, 40])
def test_the_bits_are_those_of_the_plain_product(m):
    @pypto.jit
    def kernel(x: Tensor(), w: Tensor(), out: Tensor()):
        out[:] = matmul(x, w, DT_FP32, b_trans=True)

    x, w = torch.randn(m, 300), torch.randn(70, 300)
    assert torch.equal(
        product(kernel, x, packed := pypto.prepack(w), 70), product(kernel, x, w, 70)
    )
    assert in_strips(packed)


def test_the_strips_hold_a_word_of_k_for_each_of_16_columns():
    x, w = whole_numbers(1, 35, dtype=BF16), whole_numbers(37, 35, dtype=BF16)
    product(linear_kernel(), x, packed := pypto.prepack(w), 37)
    padded = torch.nn.functional.pad(w, (0, 1, 0, 11)).view(3, 16, 18, 2).transpose(1, 2)
    address = packed._outline.data_ptr()
    held = pypto.runtime.host.bytes_at(address, padded.nbytes)
    assert address % 64 == 0 and np.array_equal(held, padded.contiguous().view(U8).flatten())


@pytest.mark.parametrize("tile_n, tile_k", [(24, 16), (32, 7)])
def test_tiles_that_may_cut_a_run_give_the_same(tile_n, tile_k):
    x, w = whole_numbers(3, 35, dtype=BF16), whole_numbers(60, 35, dtype=BF16)
    out = product(linear_kernel(True, tile_n, tile_k), x, pypto.prepack(w), 60)
    assert torch.equal(out, x.float() @ w.float().T)


def test_one_kernel_serves_weights_with_any_number_of_rows():
    @pypto.jit
    def kernel(x: Tensor(), w: Tensor([DYNAMIC, 24]), out: Tensor([2, DYNAMIC])):
        for j in loop(0, w.shape[0], 32):
            out[0:, j:] = matmul(x, view(w, [32, 24], [j, 0]), DT_FP32, b_trans=True)

    for n in 0, 40, 5, 70, 0:
        x, w = whole_numbers(2, 24), whole_numbers(n, 24)
        assert torch.equal(product(kernel, x, packed := pypto.prepack(w), n), x @ w.T)
        assert in_strips(packed) == bool(n) and torch.equal(packed.unpack(), w)


@pytest.mark.parametrize("is_flat", [False, True])
def test_each_expert_has_strips_of_its_own(backend, is_flat):
    @pypto.jit
    def kernel(x: Tensor(), w: Tensor(), chosen: Tensor(), out: Tensor()):
        experts = pypto.reshape(w, [3, 10, 20], inplace=True)
        out[:] = matmul(x, experts[chosen[0], :, :], DT_FP32)

    x, w = whole_numbers(2, 10), whole_numbers(3, 10, 20)
    packed = pypto.prepack(w.flatten() if is_flat else w)
    kernel(x, packed, torch.tensor([2], dtype=torch.int32), out := torch.zeros(2, 20))
    assert torch.equal(out, x @ w[2]) and in_strips(packed) == (backend == "cpu")


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("is_along_k", [False, True])
def test_grouped_codes_are_packed_as_their_bytes(is_along_k, is_scaled):
    @pypto.jit
    def kernel(x: Tensor(), w: Tensor(), scales: Tensor(), out: Tensor()):
        halves = [pypto.bitwise_and(w, 15), pypto.bitwise_right_shift(w, 4)]
        codes = cast(pypto.concat(halves, 2 if is_along_k else 1), DT_FP32)
        b = pypto.reshape(codes * scales if is_scaled else codes, [20, 48][:: 2 * is_along_k - 1])
        out[:] = matmul(x, b, DT_FP32, b_trans=is_along_k)

    x, codes = whole_numbers(2, 48), whole_numbers(20, 3, 16, dtype=U8, low=0, high=16)
    w, scales = codes[..., :8] | codes[..., 8:] << 4, whole_numbers(20, 3, 1)
    packed = [pypto.prepack(t if is_along_k else t.permute(1, 2, 0)) for t in (w, scales)]
    kernel(x, *packed, out := torch.zeros(2, 20))
    assert torch.equal(out, x @ (codes * scales if is_scaled else codes.float()).flatten(1).T)
    assert list(map(in_strips, packed)) == [not (is_along_k and is_scaled), False]


def test_a_loop_over_groups_takes_them_as_part_of_k():
    @pypto.jit
    def kernel(x: Tensor(), w: Tensor(), scales: Tensor(), out: Tensor()):
        total = pypto.zeros(2, 20)
        for g in loop(3):
            part = matmul(x[:, g, :], w[:, g, :], DT_INT32, b_trans=True)
            total[:] = total + cast(part, DT_FP32) * scales[g : g + 1, :]
        out[:] = total

    x, w = whole_numbers(2, 3, 8, dtype=I8), whole_numbers(20, 3, 8, dtype=I8)
    kernel(x, packed := pypto.prepack(w), scales := whole_numbers(3, 20), out := torch.zeros(2, 20))
    assert torch.equal(out, torch.einsum("mgk,ngk,gn->mn", x.float(), w.float(), scales))
    assert in_strips(packed)


def test_a_4_bit_parameter_is_packed_as_its_bytes(backend):
    @pypto.jit
    def kernel(x: Tensor(), w: Tensor([...], pypto.DT_FP4_E2M1), out: Tensor()):
        for j in loop(0, 40, 16):
            out[0:, j:] = matmul(x, cast(view(w, [16, 20], [j, 0]), DT_BF16), DT_FP32, b_trans=True)

    x, codes = whole_numbers(2, 20, dtype=BF16), whole_numbers(40, 20, dtype=U8, low=0, high=8)
    packed = pypto.prepack(codes[:, 0::2] | codes[:, 1::2] << 4)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long()]
    assert torch.equal(product(kernel, x, packed, 40), x.float() @ values.T)
    assert in_strips(packed) == (backend == "cpu")


def test_an_operand_keeps_the_layouts_that_kernels_ask_for():
    @pypto.jit
    def embed(w: Tensor(), tokens: Tensor(), out: Tensor()):
        out[:] = pypto.index_select(w, 0, tokens)

    x, w, tokens = whole_numbers(2, 32), whole_numbers(32, 32), torch.tensor([3, 30])
    wanted, packed, tensor = w.clone(), pypto.prepack(w), weakref.ref(w)
    snapshot = weakref.ref(packed._outline)
    w.zero_()
    del w
    by_rows, by_columns = linear_kernel(True), linear_kernel(False)
    for _ in range(2):
        assert torch.equal(product(by_rows, x, packed, 32), x @ wanted.T)
        gc.collect()
        assert tensor() is None and snapshot() is None
        assert torch.equal(product(by_columns, x, packed, 32), x @ wanted)
        embed(packed, tokens, out := torch.zeros(2, 32))
        assert torch.equal(out, wanted[tokens]) and len(packed._layouts) == 3


def test_repeated_calls_take_the_fast_launch_with_either_kind_of_argument(monkeypatch):
    kernel, x = linear_kernel(), whole_numbers(2, 32)
    weights = [whole_numbers(32, 32) for _ in range(3)]
    operands = [weights[0], *map(pypto.prepack, weights[1:])]
    for _ in range(2):
        for operand, w in zip(operands, weights):
            assert torch.equal(product(kernel, x, operand, 32), x @ w.T)
        assert len(kernel._earlier) == 2  # The second operand has needed no launcher of its own.
        monkeypatch.setattr(Kernel, "_measure", None)


def test_threads_share_one_conversion():
    kernel, x, w = linear_kernel(), whole_numbers(2, 256), whole_numbers(256, 256)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            operands = [pypto.prepack(w)] * 4 + [w]
            results = pool.map(lambda operand: product(kernel, x, operand, 256), operands)
            assert all(torch.equal(out, x @ w.T) for out in results) and in_strips(operands[0])


def test_the_recording_form_takes_it_through_from_torch(backend):
    x, w, out = whole_numbers(2, 8), whole_numbers(8, 20), torch.zeros(2, 20)
    a, b, c = map(pypto.from_torch, (x, packed := pypto.prepack(w), out))
    with pypto.function("linear", a, b, c):
        c[:] = matmul(a, b, DT_FP32)
    for operand in b, b, pypto.from_torch(w), b:
        out.zero_()
        pypto.runtime._device_run_once_data_from_host(a, operand, c)
        assert torch.equal(out, x @ w)
    assert in_strips(packed) == (backend == "cpu")
    assert torch.equal(product(linear_kernel(False), x, b, 20), x @ w)


def test_an_nz_annotation_pads_it():
    @pypto.jit
    def kernel(
        x: Tensor(), w: Tensor([...], DT_BF16, format=pypto.TileOpFormat.TILEOP_NZ), out: Tensor()
    ):
        out[:] = matmul(x, w, DT_FP32)

    x, w = whole_numbers(2, 16, dtype=BF16), whole_numbers(12, 20, dtype=BF16)
    assert torch.equal(product(kernel, x, pypto.prepack(w), 32), product(kernel, x, w, 32))


def test_an_operator_can_close_over_it():
    x, w = whole_numbers(2, 32), whole_numbers(32, 32)

    @pypto.custom_op("prepacked::linear", functools.partial(linear_kernel(), w=pypto.prepack(w)))
    def linear(x: torch.Tensor) -> torch.Tensor:
        return x.new_empty(len(x), 32)

    assert torch.equal(linear(x), x @ w.T)


def test_the_checker_and_debugging_take_it(monkeypatch):
    x, w = whole_numbers(2, 32), whole_numbers(32, 32)
    product(linear_kernel(), x, packed := pypto.prepack(w), 32)
    with check() as report:
        assert torch.equal(product(linear_kernel(), x, packed, 32), x @ w.T)
    assert not report.errors
    monkeypatch.setenv("PYPTO_DEBUG", "1")
    assert torch.equal(product(linear_kernel(), x, packed, 32), x @ w.T)


SCRIPT = """
import pypto, torch

@pypto.jit
def linear(x: pypto.Tensor(), w: pypto.Tensor(), out: pypto.Tensor()):
    out[:] = pypto.matmul(x, w, pypto.DT_FP32, b_trans=True)

w, out = torch.arange(1024.0).view(32, 32), torch.empty(32, 32)
for operand in w, pypto.prepack(w):
    linear(torch.eye(32), operand, out.zero_())
    assert torch.equal(out, w.T)
"""


def test_explain_and_profile_take_it(tmp_path, capsys):
    (script := tmp_path / "prepacked.py").write_text(SCRIPT)
    assert cli.main(["explain", str(script)]) == 0
    report = capsys.readouterr().out
    assert "w is prepacked; before, nothing is" in report and "w is read in strips" in report
    assert cli.main(["profile", str(script)]) == 0


@pytest.mark.parametrize("debugs", ["0", "1"])
def test_a_kernel_cannot_write_it(backend, debugs, monkeypatch):
    @pypto.jit
    def double(w: Tensor()):
        w[:] = w * 2.0

    monkeypatch.setenv("PYPTO_DEBUG", debugs)
    double(w := torch.ones(4))
    with pytest.raises(PyptoRtError, match="writes to 'w', but a prepacked operand is read-only"):
        double(packed := pypto.prepack(w))
    assert packed.unpack().tolist() == [2] * 4


SAMPLES = {
    "scalar": lambda: torch.tensor(3.0),
    "empty": lambda: torch.empty(0, 5, dtype=BF16),
    "strided": lambda: torch.randn(4, 6, 5, dtype=torch.float64).permute(2, 0, 1)[::2],
    "expanded": lambda: torch.tensor([True, False]).expand(3, 2),
    "fp8": lambda: torch.randn(4, 6).to(torch.float8_e4m3fn).T,
    "fp4": lambda: torch.arange(24, dtype=U8).view(4, 6).view(torch.float4_e2m1fn_x2).T,
    "parameter": lambda: torch.nn.Parameter(torch.randn(3)),
    "npu": lambda: torch.randn(3, 4).npu().T,
}


@pytest.mark.parametrize("name", SAMPLES)
def test_any_tensor_comes_back_from_it_and_from_its_copies(name):
    w = SAMPLES[name]()
    packed, bits = pypto.prepack(w), U8 if w.element_size() == 1 else w.dtype
    for operand in packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed)):
        assert (operand.shape, operand.dtype, operand.device) == (w.shape, w.dtype, w.device)
        operand.unpack().view(bits).zero_()
        assert_close(operand.unpack().view(bits), w.detach().view(bits), rtol=0, atol=0)
    assert pypto.prepack(packed) is packed


def test_weights_may_be_on_the_npu_or_in_numpy():
    x, w, kernel = whole_numbers(2, 32), whole_numbers(32, 32), linear_kernel()
    kernel(x.npu(), pypto.prepack(w.npu()), out := torch.zeros(2, 32).npu())
    assert torch.equal(out.cpu(), x @ w.T)
    assert torch.equal(product(kernel, x, pypto.prepack(w.numpy()[::-1]), 32), x @ w.flip(0).T)


@pytest.mark.parametrize(
    "make, text",
    [
        (lambda: [1.0], "must be a torch tensor, but is a list"),
        (lambda: pypto.from_torch(torch.ones(2)), "prepack the torch tensor itself"),
        (lambda: torch.ones(2, device="meta"), "is on the device 'meta'"),
        (lambda: torch.eye(2).to_sparse(), "must be a dense tensor"),
    ],
)
def test_a_bad_argument_is_refused(make, text):
    with pytest.raises(FeError, match=text):
        pypto.prepack(make())


def test_it_is_checked_as_its_tensor_would_be():
    @pypto.jit
    def kernel(w: Tensor([4], DT_INT32), extra=None):
        pass

    with pytest.raises(FeError, match="dtype"):
        kernel(pypto.prepack(torch.ones(4)))
    with pytest.raises(FeError, match="'extra' is a tensor, but its parameter is not annotated"):
        kernel(w := pypto.prepack(torch.ones(4, dtype=torch.int32)), w)


def test_a_lazily_negated_view_keeps_its_values():
    z = torch.randn(4, 6, dtype=torch.complex64)
    assert torch.equal(pypto.prepack(z.conj().imag).unpack(), -z.imag)
