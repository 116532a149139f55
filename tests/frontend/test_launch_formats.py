"""Arguments that a kernel sees differently from how they lie in memory."""

import pytest
import torch
from torch.testing import assert_close

import pypto
from pypto import DT_FP32, DYNAMIC, Tensor

pytestmark = pytest.mark.usefixtures("backend")

NZ = pypto.TileOpFormat.TILEOP_NZ
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def nibbles(data):
    return torch.stack([data & 15, data >> 4], -1).flatten(-2).long()


@pytest.mark.parametrize("rows", [31, DYNAMIC])
def test_an_nz_argument_is_padded_with_valid_zeros(rows):
    @pypto.jit
    def kernel(x: Tensor([rows, 20], pypto.DT_FP16, format=NZ), out: Tensor()):
        assert x.shape[1] == 32
        out[:] = pypto.cast(x[0:48, :], DT_FP32) + 1.0

    x, out = torch.randn(31, 20).half(), torch.zeros(48, 32)
    for _ in range(2):
        kernel(x, out.zero_())
        assert_close(out[:32], torch.nn.functional.pad(x.float(), (0, 12, 0, 1)) + 1)
        assert not out[32:].any()


def test_writes_to_a_recorded_nz_argument_come_back():
    data = torch.randn(3, 5)
    wanted, x = data * 2, pypto.from_torch(data, tensor_format=NZ)
    with pypto.function("k", x):
        x[:] = x * 2.0
    pypto.runtime._device_run_once_data_from_host(x)
    assert (x.shape, x.ori_shape) == ([16, 8], [3, 5]) and torch.equal(data, wanted)


@pytest.mark.parametrize("shape", [[...], [3, 2048], [3, 4096], [DYNAMIC, DYNAMIC]])
def test_single_4_bit_values_double_the_last_axis(shape):
    @pypto.jit
    def kernel(x: Tensor(shape, pypto.DT_FP4_E2M1), out: Tensor()):
        out[:] = pypto.cast(x[0:3, 0:4096], pypto.DT_BF16)

    x, out = torch.randint(256, (3, 2048), dtype=torch.uint8), torch.empty(3, 4096).bfloat16()
    kernel(x, out)
    assert torch.equal(out.float(), E2M1[nibbles(x)])


def test_an_output_of_pairs_fills_the_first_half_of_its_buffer():
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor([1, 64], pypto.DT_FP4_E2M1X2)):
        out[:] = pypto.cast(x, pypto.DT_FP4_E2M1X2)

    codes, out = torch.randint(16, (1, 64)), torch.full((1, 64), 0xAB, dtype=torch.uint8)
    kernel(E2M1[codes].bfloat16(), out)
    assert torch.equal(nibbles(out[:, :32]), codes) and (out[:, 32:] == 0xAB).all()


def test_writing_some_4_bit_elements_keeps_their_neighbours():
    data = torch.tensor([[0x21, 0x43]], dtype=torch.uint8)
    x = pypto.from_torch(data, dtype=pypto.DT_FP4_E2M1)
    with pypto.function("k", x):
        x[0:, 1:] = x[0:1, 3:4]
    pypto.runtime._device_run_once_data_from_host(x)
    assert data.tolist() == [[0x41, 0x43]]


def test_a_scalar_tensor_has_one_element():
    @pypto.jit
    def kernel(x: Tensor([1]), y: Tensor([DYNAMIC])):
        x[:] = x + y[0:1]

    x = torch.tensor(1.0)
    for _ in range(2):
        kernel(x, torch.tensor(2.0))
    assert x.item() == 5 and pypto.from_torch(x).shape == [1]
