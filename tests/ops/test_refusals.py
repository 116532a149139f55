"""What operations refuse, and with which error. None of it needs a kernel."""

import math

import numpy as np
import pytest
import torch
from ops.harness import bare

import pypto as p
from pypto import experimental
from pypto.error import FeError, PyptoError

X, HALF, INT, BYTE, MASK = (bare([4, 8], t) for t in ("FP32", "FP16", "INT32", "UINT8", "BOOL"))
Y, ROW, INDEX, DYNAMIC = bare([8, 6]), bare([8]), bare([4], "INT32"), bare([-1, 8])
A8, B8 = bare([4, 8], "INT8"), bare([8, 6], "INT8")
IMAGE, KERNEL = bare([1, 4, 9]), bare([2, 4, 3])
NZ = p.TileOpFormat.TILEOP_NZ


def extended(a=X, b=Y, dtype=p.DT_FP32, **extras):
    return p.matmul(a, b, dtype, extend_params=extras)


def scaled(dtype="FP8E4M3", scale=(4, 1, 2), scale_dtype="FP8E8M0"):
    scales = bare(scale, scale_dtype), bare([1, 6, 2], "FP8E8M0")
    return p.scaled_mm(bare([4, 8], dtype), bare([8, 6], dtype), p.DT_FP32, *scales)


def conv(weight=KERNEL, strides=(1,), paddings=(0, 0), dilations=(1,), **keywords):
    return p.conv(IMAGE, weight, p.DT_FP32, strides, paddings, dilations, **keywords)


GRAD, PLANES, FILTERS = bare([1, 2, 3, 3]), bare([1, 4, 5, 5]), bare([2, 4, 3, 3])
PLAIN = {"out_dtype": p.DT_FP32, "strides": [1, 1], "paddings": [0] * 4, "dilations": [1, 1]}


def for_input(grad=GRAD, size=(1, 4, 5, 5), weight=FILTERS, **keywords):
    return p.conv_backward_input(grad, size, weight, **PLAIN | keywords)


def for_filter(grad=GRAD, size=(2, 4, 3, 3), input=PLANES, **keywords):
    return p.conv_backward_filter(grad, input, size, **PLAIN | keywords)


def of_gradients(**keywords):
    return [lambda op=op: op(**keywords) for op in (for_input, for_filter)]


TYPE_ERRORS = [
    *of_gradients(size=4),
    *of_gradients(grad=None),
    *of_gradients(out_dtype="FP32"),
    *(
        lambda op=op, x=x, flag=flag: op(x, 0, propagate_nan=flag)
        for op in (p.amax, p.amin, p.argmax, p.argmin, p.maximum, p.minimum, p.Tensor.argmax)
        for x, flag in [(X, 0), (INT, None)]
    ),
    *(lambda x=x: INT + x for x in (math.inf, math.nan, p.Element(p.DT_FP32, 0.5))),
    lambda: p.where(MASK, INT, 0.5),
    lambda: p.where(MASK, INT, p.Element(p.DT_INT16, 1.0)),
    *(
        lambda op=op: op(INT, 2.5)
        for op in (p.add, p.sub, p.mul, p.div, p.fmod, p.remainder, p.floor_div, p.ceil_div)
    ),
    *(lambda op=op: op(1, 2) for op in (p.remainder, p.maximum, p.minimum, p.bitwise_left_shift)),
    *(lambda op=op: op(INT, 1.5) for op in (p.bitwise_and, p.bitwise_or, p.bitwise_xor)),
    lambda: p.bitwise_and(X, 1.0),
    lambda: p.add(1, X),
    lambda: p.exp([1.0]),
    lambda: p.pow(X, "2"),
    lambda: p.sum(X, 1.0),
    lambda: p.cast(X, "FP16"),
    lambda: p.where(BYTE, X, X),
    lambda: p.one_hot([1], 3),
    lambda: p.one_hot(INT, 3.0),
    lambda: p.scatter(X, 0, X, 1),
    lambda: p.scatter(X, 0, INDEX, "1"),
    lambda: p.matmul(X, Y, "FP32"),
    lambda: p.matmul(X, Y, p.DT_FP32, a_trans=0),
    lambda: p.matmul(X, Y, p.DT_FP32, extend_params=[]),
]
VALUE_ERRORS = [
    *of_gradients(out_dtype=p.DT_FP16),
    *of_gradients(grad=bare([1, 2, 3, 3], "BF16")),
    lambda: for_input(bare([1, 2, 3, 3], "INT8"), weight=bare([2, 4, 3, 3], "INT8")),
    *(lambda slope=slope: p.lrelu(X, slope) for slope in (-1, math.nan, math.inf)),
    *(lambda divisor=divisor: p.fmod(X, divisor) for divisor in (math.nan, math.inf)),
    lambda: p.pad(INT, (0, 1), value=1.5),
    lambda: p.fillpad(INT, value=1.5),
    lambda: p.arange(),
    lambda: p.arange(1, 2, 3, 4),
    lambda: p.scatter(X, 0, INT, 1, reduce="max"),
    lambda: p.scatter_update(X, 0, INT, X),
    lambda: p.scatter_update(IMAGE, -2, INT, IMAGE),
    lambda: p.uniform([1] * 5, [1], [0, 0], [1], p.DT_FP32),
    lambda: p.uniform([4], [1, 2], [0, 0], [1], p.DT_FP32),
    lambda: p.uniform([4], [1], [0], [1], p.DT_FP32),
    lambda: p.normal([4], [1], [0, 0], [2], p.DT_FP32),
    lambda: p.normal([4], [1], [0, 0], [1], p.DT_INT32),
    lambda: p.matmul(X, Y, p.DT_FP32, c_matrix_nz=True),
    lambda: p.matmul(X, bare([8, 8], format=NZ), p.DT_FP32),
    lambda: p.matmul(HALF, Y, p.DT_FP32),
    lambda: conv(bare([2, 4, 3], "FP16")),
    lambda: conv(extend_params={"bias_tensor": bare([2], "FP16")}),
]
RUNTIME_ERRORS = [
    *of_gradients(size=[1, 4, 5]),
    lambda: for_filter(bare([1, 2, 7]), KERNEL.shape, IMAGE),
    lambda: p.one_hot(INT, -1),
    lambda: p.matmul(ROW, ROW, p.DT_FP32),
    lambda: p.matmul(IMAGE, Y, p.DT_FP32),
    lambda: extended(A8, B8, p.DT_INT32, trans_mode=p.TransMode.CAST_RINT),
    lambda: scaled(scale=(4, 2)),
    lambda: scaled(scale=(4, 2, 2)),
    lambda: scaled("FP4_E1M2"),
    lambda: conv(X),
    lambda: conv(transposed=True),
]
REFUSED = [
    *of_gradients(grad=bare([1, 2, 3, 4])),
    *of_gradients(grad=bare([2, 2, 3, 3])),
    *of_gradients(grad=bare([1, 3, 3, 3])),
    *of_gradients(size=[-1, 4, 5, 5]),
    *of_gradients(strides=[2, 1]),
    *of_gradients(paddings=[0, 0]),
    *of_gradients(dilations=[3, 1]),
    *of_gradients(groups=2),
    lambda: X + HALF,
    lambda: X + Y,
    lambda: X < HALF,
    lambda: p.matmul(X, Y, p.DT_DOUBLE),
    lambda: p.bitwise_and(X, X),
    lambda: p.pow(BYTE, 0.5),
    lambda: p.pow(BYTE, INT),
    lambda: p.gcd(BYTE, 256),
    lambda: p.prelu(X, bare([4])),
    lambda: p.clip(ROW, X),
    lambda: p.where(X, X, X),
    lambda: p.axpy_(ROW, X),
    lambda: p.axpy_(HALF, X),
    lambda: p.cast(bare([3]), p.DT_FP4_E2M1),
    lambda: p.sum(X, 2),
    lambda: p.softmax(X, -3),
    lambda: p.var(X, [1, -1]),
    lambda: p.rms_norm(X, bare([4])),
    lambda: p.topk(X, 2, 0),
    lambda: p.full([-1, 2], 0, p.DT_FP32),
    lambda: p.full([2, 2], 0, p.DT_FP32, valid_shape=[1]),
    lambda: p.arange(3, 3),
    lambda: p.arange(0, 1, 1e-9),
    lambda: p.arange(2**31, 2**31 + 2),
    lambda: p.permute(X, [0, 0]),
    lambda: p.expand_clone(X, [8, 8]),
    lambda: p.expand_clone(ROW, [4, 8]),
    lambda: p.expand_clone(X, [-1, 8]),
    lambda: p.concat([]),
    lambda: p.concat([X, Y]),
    lambda: p.concat([X, HALF]),
    lambda: p.pad(X, (1, 0)),
    lambda: p.pad(X, (0, -1)),
    lambda: p.pad(ROW, (0, 1, 0, 1)),
    lambda: p.pad(X, (0, 1), "reflect"),
    lambda: p.fillpad(X, "reflect"),
    lambda: p.triu(ROW),
    lambda: p.gathermask(X, 8),
    lambda: p.gathermask(Y, 3),
    lambda: p.interleave(X, Y),
    lambda: p.unpack(bare([6], "UINT8"), p.DT_FP32),
    lambda: p.gather(X, 0, INDEX),
    lambda: p.gather(Y, 0, INT),
    lambda: p.scatter(X, 0, INT, Y),
    lambda: p.scatter(X, 0, INT, HALF),
    lambda: p.index_add(X, 1, INDEX, X),
    lambda: p.index_add(X, 0, INDEX, X, alpha=math.inf),
    lambda: p.index_add(A8, 0, INDEX, A8, alpha=128),
    lambda: p.index_put_(X, [INDEX], Y),
    lambda: p.scatter_update(X, -2, INDEX, X),
    lambda: p.scatter_update(X, -2, bare([2, 2]), X),
    lambda: p.scatter_update(X, -2, bare([2, 2], "INT32"), bare([2, 2, 1, 8])),
    lambda: X @ X,
    lambda: bare([2, 4, 8]) @ bare([3, 8, 6]),
    lambda: p.matmul(X, Y, p.DT_INT16),
    lambda: extended(bias_tensor=bare([6])),
    lambda: extended(bias_tensor=bare([1, 6], "FP16")),
    lambda: extended(bias_tensor=bare([1, 6], format=NZ)),
    lambda: extended(scale=2.0),
    lambda: extended(A8, B8, p.DT_FP16),
    lambda: extended(A8, B8, p.DT_INT8, scale=1e-7),
    lambda: extended(A8, B8, p.DT_FP16, scale_tensor=bare([1, 6])),
    lambda: scaled("FP16"),
    lambda: scaled(scale_dtype="UINT8"),
    lambda: conv(strides=[1, 1]),
    lambda: conv(strides=[64]),
    lambda: conv(dilations=[0]),
    lambda: conv(dilations=[5]),
    lambda: conv(paddings=[3, 0]),
    lambda: conv(groups=2),
    lambda: p.quantize(X, ROW, p.DT_UINT8, 0),
    lambda: p.quantize(X, ROW, p.DT_INT8, 1),
    lambda: p.quantize(IMAGE, bare([4, 9]), p.DT_INT8, 0),
    lambda: p.dequantize(BYTE, ROW, p.DT_FP32, 0),
    lambda: p.quant_mx(X, p.DT_INT8),
    lambda: p.quant_mx(X, axis=-2),
    lambda: experimental.gather_in_l1(X, *[bare([1, 4], "INT32")] * 2, 2, 9, False, False),
    lambda: experimental.transposed_batchmatmul(IMAGE, KERNEL, p.DT_FP32),
]


@pytest.mark.parametrize(
    ("call", "start"),
    [
        *((call, "F00001, TypeError") for call in TYPE_ERRORS),
        *((call, "F00002, ValueError") for call in VALUE_ERRORS),
        *((call, "F00003, RuntimeError") for call in RUNTIME_ERRORS),
    ],
)
def test_coded_errors_are_plain_pypto_errors(call, start):
    with pytest.raises(PyptoError, match=f"^ErrCode: {start}: ") as caught:
        call()
    assert type(caught.value) is PyptoError


@pytest.mark.parametrize("call", REFUSED)
def test_other_refusals_are_runtime_errors(call):
    with pytest.raises(RuntimeError):
        call()


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: p.where(MASK, HALF, 0.0), "data type inconsistent"),
        (lambda: p.where(MASK, HALF, 0.0), r"\nhelp: .*pypto.Element\(pypto.DT_FP16, "),
        (lambda: p.where(MASK, -1.5, bare([8], "BF16")), r"\nhelp: .*Element\(pypto.DT_BF16, "),
        (lambda: p.where(BYTE, X, X), r"\nhelp: .*BOOL"),
        (lambda: p.where(MASK, BYTE, -1.0), "negative"),
        (lambda: p.where(BYTE, X, HALF), "data type inconsistent"),
        (lambda: p.where(BYTE, BYTE, -1), "negative"),
        (lambda: extended(bias=None), "did you mean 'bias_tensor'"),
        (lambda: conv(extend_params={"reluType": 1}), "did you mean 'relu_type'"),
        (lambda: p.exp(torch.ones(2)), r"needs a Tensor, but got torch\.Tensor"),
        (lambda: p.where(MASK, p.Element(p.DT_UINT8, -1), 1), "negative"),
        (lambda: p.full([2], -1, p.DT_UINT16), "negative"),
        (lambda: p.full([2], p.Element(p.DT_UINT8, -1), p.DT_UINT8), "negative"),
    ],
)
def test_errors_hold_the_text_that_programs_match(call, text):
    with pytest.raises(PyptoError, match=text):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: X + DYNAMIC,
        lambda: p.sum(DYNAMIC, 0),
        lambda: p.cast(DYNAMIC, p.DT_FP32),
        lambda: p.clip(DYNAMIC),
        lambda: p.transpose(DYNAMIC, 0, 0),
        lambda: DYNAMIC @ Y,
        lambda: DYNAMIC.fill_(0),
        lambda: p.index_add(DYNAMIC, 0, INDEX, X),
    ],
)
def test_dynamic_operands_are_refused(call):
    with pytest.raises(RuntimeError, match="Dynamic shape tensors are not allowed as operation op"):
        call()


def test_the_matmul_operator_needs_a_dtype_that_implies_its_result():
    assert (A8 @ B8).dtype == p.DT_INT32
    with pytest.raises(FeError):
        bare([4, 8], "FP8E4M3") @ bare([8, 6], "FP8E4M3")


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (lambda: p.where(MASK, 1, 0), "FP32"),
        (lambda: p.where(MASK, 0, HALF), "FP16"),
        (lambda: p.where(MASK, p.Element(p.DT_BF16, 1.0), 0), "BF16"),
        (lambda: p.var(p.zeros(np.array([2, 3])), np.array([0, 1])), "FP32"),
        (lambda: p.pow(INT, 2), "INT32"),
        (lambda: p.pow(INT, 2.0), "FP32"),
        (lambda: p.pow(INT, p.Element(p.DT_FP32, 2)), "FP32"),
        (lambda: p.pow(BYTE, 2.0), "UINT8"),
        (lambda: p.pow(INT, HALF), "FP16"),
        (lambda: p.pow(HALF, bare([8], "BF16")), "FP32"),
        (lambda: p.matmul(bare([4, 8], "FP8E5M2"), bare([8, 6], "FP8E4M3"), p.DT_BF16), "BF16"),
        (lambda: p.matmul(bare([4, 8], "FP4_E2M1"), bare([8, 6], "FP4_E2M1"), p.DT_INT32), "INT32"),
        (lambda: extended(bias_tensor=p.tensor(), scale_tensor=None, relu_type=1), "FP32"),
        (lambda: extended(bias_tensor=None), "FP32"),
        (lambda: conv(extend_params={"scale": 0.0}), "FP32"),
    ],
)
def test_mixtures_that_are_allowed_have_their_dtype(call, dtype):
    assert call().dtype.name == f"DT_{dtype}"


def test_a_tensor_is_hashable_and_unequal_to_other_things():
    assert X not in (None, "x")
    assert {X: 1}[X] == 1
