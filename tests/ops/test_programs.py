"""Operations inside whole programs: loops over tiles with tails, in each front end."""

import pytest
import torch
from forms import FORMS, run
from ops import formats
from ops.catalogue.matrix import quant_mx
from torch.nn import functional

import pypto
from pypto import experimental

pytestmark = pytest.mark.usefixtures("backend")
each_form = pytest.mark.parametrize("form", FORMS)


def paged(dtype=torch.float32):
    """A cache, slots of which one is negative and one repeats, new rows, and the updated cache."""
    cache, rows = torch.randn(6, 4, 1, 8).to(dtype), torch.randn(5, 2, 1, 8).to(dtype)
    slots = torch.tensor([[3, 22], [-1, 7], [0, 23], [7, 12], [9, 10]])
    updated = cache.clone()
    for slot, row in zip(slots.flatten().tolist(), rows.flatten(0, 1)):
        if slot >= 0:
            updated.flatten(0, 1)[slot] = row
    return cache, slots, rows, updated


def update(cache, slots, rows, i):
    """Writes the `i`-th two batches. The last tile is a tail."""
    index = pypto.view(slots, [2, 2], [i * 2, 0])
    src = pypto.view(rows, [2, 2, 1, 8], [i * 2, 0, 0, 0])
    return pypto.scatter_update(cache, -2, index, src if cache.dim == 4 else src.reshape([4, 8]))


def moves_the_result(cache, slots, rows, out):
    for i in pypto.loop(3):
        out[:] = update(cache, slots, rows, i)


def assembles_the_result(cache, slots, rows, out):
    for i in pypto.loop(3):
        whole = pypto.view(cache, [6, 4, 1, 8], [0] * 4)
        pypto.assemble(update(whole, slots, rows, i), [0] * 4, out)


def assembles_a_holder(cache, slots, rows, out):
    for i in pypto.loop(3):
        held = pypto.tensor()
        held.move(update(pypto.view(cache, [6, 4, 1, 8], [0] * 4), slots, rows, i))
        pypto.assemble(held, [0] * 4, out)


def updates_an_alias(cache, slots, rows, out):
    flat = pypto.reshape(cache, [cache.shape[0] * 4, 8], inplace=True)
    for i in pypto.loop(3):
        cache.move(update(flat, slots, rows, i))
    for i in pypto.loop(6):
        out[i:, :, :, :] = flat[i * 4 : i * 4 + 4, :].reshape([1, 4, 1, 8])


@each_form
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("body", "dynamic"),
    [
        (moves_the_result, ()),
        (moves_the_result, (0, 1, 2, 3)),
        (assembles_the_result, ()),
        (assembles_a_holder, ()),
        (updates_an_alias, (0, 3)),
    ],
)
def test_cache_updates_add_up_over_a_loop(form, shared, body, dynamic):
    cache, slots, rows, updated = paged(torch.bfloat16)
    out = cache if shared else torch.zeros_like(cache)
    run(form, body, cache, slots, rows, out, dynamic=dynamic)
    assert torch.equal(cache, updated) and torch.equal(out, updated)


@each_form
def test_an_updated_cache_is_an_ordinary_value(form):
    def body(cache, slots, rows, out):
        for i in pypto.loop(3):
            out[:] = update(cache, slots, rows, i).reshape([24, 8]) * 2

    cache, slots, rows, updated = paged()
    run(form, body, cache, slots, rows, out := torch.zeros(24, 8))
    assert torch.equal(out, updated.reshape(24, 8) * 2)


@each_form
def test_indexed_writes_to_an_argument_add_up_over_a_loop(form):
    def body(added, put, index, values):
        for i in pypto.loop(3):
            places, rows = index[i * 4 : i * 4 + 4], values[i * 4 : i * 4 + 4, :]
            pypto.index_add_(added, 0, places, rows, alpha=2)
            pypto.index_put_(put, (places,), rows, accumulate=True)

    added, put, index = torch.ones(5, 3), torch.ones(5, 3), torch.randint(5, [10])
    run(form, body, added, put, index, values := torch.randn(10, 3), dynamic=(0, 1))
    torch.testing.assert_close(added, torch.ones(5, 3).index_add(0, index, values, alpha=2))
    torch.testing.assert_close(put, torch.ones(5, 3).index_add(0, index, values))


@each_form
def test_a_paged_gather_reads_beyond_the_view_that_it_is_given(form):
    def body(cache, tokens, table, out):
        flat = pypto.reshape(cache, [cache.shape[0] * 4, 12], inplace=True)
        for b in pypto.loop(2):
            origin = pypto.view(flat, [2, 8], [0, 8], valid_shape=[1, 4])
            live = pypto.view(tokens, [1, 6], [b, 0], valid_shape=[1, 5])
            pages = table[b : b + 1, :]
            out[b * 6 :, :] = experimental.gather_in_ub(origin, live, pages, 4, -2)

    cache, tokens = torch.randn(6, 4, 12), torch.randint(12, [2, 6], dtype=torch.int32)
    table, out = torch.randperm(6).int().reshape(2, 3), torch.ones(12, 8)
    tokens[:, 5] = 2**30
    run(form, body, cache, tokens, table, out, dynamic=(0,))
    live, expected = tokens[:, :5].long(), torch.ones(2, 6, 8)
    expected[:, :5, :4] = cache[table.gather(1, live // 4), live % 4, 8:]
    assert torch.equal(out, expected.flatten(0, 1))


@each_form
def test_a_convolution_is_tiled_over_batches_and_filters(form):
    def body(x, w, bias, out):
        for n in pypto.loop(2):
            for c in pypto.loop(2):
                extras = {"bias_tensor": bias[c * 4 : c * 4 + 4], "relu_type": 1}
                tiles = x[n * 2 : n * 2 + 2], w[c * 4 : c * 4 + 4]
                steps = [1, 2, 1], [1, 1, 0, 0, 2, 2], [1, 1, 2]
                result = pypto.conv(*tiles, pypto.DT_FP32, *steps, extend_params=extras)
                pypto.assemble(result, [n * 2, c * 4, 0, 0, 0], out)

    x, w, bias = torch.randn(3, 2, 4, 7, 6), torch.randn(6, 2, 2, 3, 3), torch.randn(6)
    expected = functional.conv3d(x, w, bias, [1, 2, 1], [1, 0, 2], [1, 1, 2]).relu()
    run(form, body, x, w, bias, out := torch.zeros_like(expected))
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)


def block_quantised(x, exponent):
    """The quotients and the scales of `quant_mx`, for a format with this largest exponent."""
    runs = x.float().unflatten(-1, (-1, 32))
    scales = (runs.abs().amax(-1, keepdim=True).log2().floor() - exponent).exp2()
    return runs / scales, scales


@each_form
def test_block_scales_pass_from_quant_mx_to_scaled_mm(form):
    def body(a, b, out):
        right, right_scales = pypto.quant_mx(b, axis=-2)
        for i in pypto.loop(2):
            left, scales = a[i * 4 : i * 4 + 4, :].quant_mx()
            out[i * 4 :, :] = pypto.scaled_mm(left, right, pypto.DT_FP32, scales, right_scales)

    def rounded(x):
        quotients, scales = block_quantised(x, 8)
        return (quotients.clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales).flatten(-2)

    a, b, out = torch.randn(7, 128), torch.randn(128, 5), torch.zeros(7, 5)
    run(form, body, a, b, out)
    torch.testing.assert_close(out, rounded(a) @ rounded(b.T).T, rtol=1e-4, atol=1e-4)


FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp4(packed):
    return FP4_VALUES[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()]


def test_4_bit_arguments_count_single_values():
    @pypto.jit
    def kernel(
        a: pypto.Tensor([pypto.DYNAMIC, 64], pypto.DT_FP4_E2M1),
        b: pypto.Tensor([], pypto.DT_FP4_E2M1),
        out: pypto.Tensor([], pypto.DT_FP32),
    ):
        for i in pypto.loop(2):
            out[i * 4 :, :] = pypto.matmul(a[i * 4 : i * 4 + 4, :], b, pypto.DT_FP32, b_trans=True)

    a, b = (torch.randint(256, [rows, 32], dtype=torch.uint8) for rows in (7, 5))
    kernel(a, b, out := torch.zeros(7, 5))
    assert torch.equal(out, fp4(a) @ fp4(b).T)


@pytest.mark.parametrize("axis", [-1, -2])
def test_quantised_tiles_are_stored_to_a_parameter_of_4_bit_floats(axis):
    @pypto.jit
    def kernel(
        x: pypto.Tensor([pypto.DYNAMIC, 128]),
        q: pypto.Tensor([pypto.DYNAMIC, 128], pypto.DT_FP4_E2M1),
    ):
        for i in pypto.loop(0, x.shape[0], 64):
            for j in range(0, 128, 64):
                q[i:, j:] = x[i : i + 64, j : j + 64].quant_mx(pypto.DT_FP4_E2M1, axis=axis)[0]

    x = torch.randn(96, 128).bfloat16()
    kernel(x, q := torch.zeros(96, 64, dtype=torch.uint8))
    codes, _ = quant_mx(x.double(), pypto.DT_FP4_E2M1, pypto.ROUND_DOWN, axis)
    assert torch.equal(q.flatten(), formats.to_bytes(codes, "FP4_E2M1"))


def test_an_output_of_4_bit_pairs_fills_the_first_half_of_its_buffer():
    @pypto.jit
    def kernel(x: pypto.Tensor(), q: pypto.Tensor([1, 64], pypto.DT_FP4_E2M1X2)):
        q[:] = pypto.quant_mx(x, pypto.DT_FP4_E2M1X2)[0]

    packed = torch.randint(256, [1, 32], dtype=torch.uint8)
    packed[0, ::16] = 7
    kernel(fp4(packed).half() * 4, q := torch.full([1, 64], 9, dtype=torch.uint8))
    assert torch.equal(q[:, :32], packed) and q[:, 32:].eq(9).all()


def test_the_padding_of_an_nz_operand_is_valid():
    nz = pypto.Tensor([], pypto.DT_FP16, format=pypto.TileOpFormat.TILEOP_NZ)

    @pypto.jit
    def kernel(a: nz, b: nz, bias: pypto.Tensor(), out: pypto.Tensor()):
        for i in pypto.loop(2):
            rows = a[i * 16 : i * 16 + 16, :]
            extras = {"bias_tensor": bias}
            out[i * 16 :, :] = pypto.matmul(rows, b, pypto.DT_FP32, extend_params=extras)

    a, b, bias = torch.randn(31, 20).half(), torch.randn(20, 16).half(), torch.randn(1, 16)
    kernel(a, b, bias, out := torch.zeros(32, 16))
    torch.testing.assert_close(out, functional.pad(a, (0, 0, 0, 1)).float() @ b.float() + bias)
