import numpy as np
import pytest
import torch

from pypto.error import FeError
from pypto.language import dtypes, enums
from pypto.language.dtypes import DataType
from pypto.language.element import Element

ENUMS = [kind for name in enums.__all__ if isinstance(kind := getattr(enums, name), type)]


@pytest.mark.parametrize("kind", [DataType, *ENUMS])
def test_members_count_from_zero_and_print_their_names(kind):
    for position, member in enumerate(kind):
        assert member and {member: 1}[member]
        assert str(member) == repr(member) == f"{kind.__name__}.{member.name}"
        if kind is enums.StatusType:
            assert member.value == member.name
        else:
            assert int(member) == member.value == position


def test_every_data_type_has_a_name_of_its_own():
    assert all(getattr(dtypes, dtype.name) is dtype for dtype in DataType)
    assert {dtype.name for dtype in DataType} < set(dtypes.__all__)


def test_sizes_agree_with_torch():
    for dtype in set(DataType) - {dtypes.DT_INT4, dtypes.DT_FP8, dtypes.DT_HF4, dtypes.DT_BOTTOM}:
        theirs = dtypes.to_torch_dtype(dtype)
        assert dtypes.bytes_of(dtype) == theirs.itemsize
        assert dtypes.from_torch_dtype(theirs) is dtype or theirs is torch.uint8
    assert [dtypes.bits(d) for d in (dtypes.DT_FP4_E2M1, dtypes.DT_FP4_E2M1X2)] == [4, 8]


def test_element_is_a_read_only_number():
    element = Element(dtypes.DT_INT32, np.int64(3))
    assert (element.dtype, element.value, type(element.value)) == (dtypes.DT_INT32, 3, int)
    with pytest.raises(AttributeError):
        element.value = 4


@pytest.mark.parametrize("dtype", dtypes.DataType)
def test_an_element_of_a_float_type_holds_a_float(dtype):
    is_float = dtype.name.startswith(("DT_FP", "DT_BF", "DT_HF", "DT_DOUBLE"))
    for data in 2, np.int8(2):
        value = Element(dtype, data).value
        assert (value, type(value)) == (2, float if is_float else int)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: Element(dtypes.DT_FP32, "1"),
        lambda: Element(torch.float32, 1.0),
        lambda: dtypes.bytes_of(dtypes.DT_BOTTOM),
        lambda: dtypes.from_torch_dtype(torch.complex64),
        lambda: dtypes.to_torch_dtype(dtypes.DT_INT4),
    ],
)
def test_misuse(misuse):
    with pytest.raises(FeError):
        misuse()
