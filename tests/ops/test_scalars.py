"""Numbers that do not suit the tensor which they meet."""

import math
import operator

import numpy as np
import pytest
import torch
from ops.harness import bare, data, dt, run, run_all

import pypto
from pypto.error import PyptoError, PyptoRtError

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
VALUES = {
    "INT8": [-128, 0, 44, 127],
    "UINT8": [0, 44, 255],
    "INT32": [-(2**31), 0, 44, 2**31 - 1],
    "INT64": [-(2**63), -1, 44, 2**63 - 1],
}


def lists(results):
    return [result.tolist() for result in results]


@pytest.mark.parametrize("dtype", VALUES)
def test_a_comparison_takes_a_constant_at_its_value(backend, dtype):
    numbers = [-1, 300, 2**32 + 44, 2.0**63, -(2**70), -math.inf, math.nan]
    pairs = [(compare, n) for compare in COMPARISONS[::2] for n in numbers]
    results = run(lambda x: [compare(x, n) for compare, n in pairs], data(VALUES[dtype], dtype))
    assert lists(results) == [[compare(x, n) for x in VALUES[dtype]] for compare, n in pairs]


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", VALUES)
def test_a_comparison_takes_a_run_time_scalar_at_its_value(backend, dtype):
    for n in -1, 44, 300, 2**32 + 44, -(2**40):
        operands = data(VALUES[dtype], dtype), data([n], "INT64")
        results = run(lambda x, t: [compare(x, t[0]) for compare in COMPARISONS], *operands)
        assert lists(results) == [[compare(x, n) for x in VALUES[dtype]] for compare in COMPARISONS]


@pytest.mark.parametrize("dtype", ["INT8", "UINT8", "INT32"])
def test_a_bound_beyond_the_dtype_changes_nothing(backend, dtype):
    def bounded(x, t):
        constant = [pypto.clip(x, -(2**33), 2**33), x.maximum(-1e30), pypto.minimum(2**32, x)]
        return [*constant, pypto.clip(x, -t[0], t[0])]

    results = run(bounded, data(VALUES[dtype], dtype), data([2**32 + 5], "INT64"))
    assert lists(results) == [VALUES[dtype]] * 4


UNFIT = {
    "maximum": lambda x, n: pypto.maximum(n, x),
    "minimum": lambda x, n: pypto.minimum(x, -n),
    "clip": lambda x, n: pypto.clip(x, n, n + 1),
    "floor_div": pypto.floor_div,
    "ceil_div": pypto.ceil_div,
    "fmod": pypto.fmod,
    "remainder": lambda x, n: pypto.remainder(n, x),
    "gcd": pypto.gcd,
    "pow": lambda x, n: pypto.pow(x, -n),
    "bitwise_left_shift": pypto.bitwise_left_shift,
    "bitwise_right_shift": pypto.bitwise_right_shift,
}


@pytest.mark.parametrize("op", UNFIT)
def test_a_constant_that_would_wrap_into_a_wrong_result_is_refused(op):
    with pytest.raises(RuntimeError, match=f"{op}: -?257 is outside the range of DT_INT8"):
        UNFIT[op](bare([4], "INT8"), 257)
    with pytest.raises(RuntimeError, match=f"{op}: -?257.0 is outside the range of DT_INT8"):
        UNFIT[op](bare([4], "INT8"), 257.0)


@pytest.mark.parametrize("op", ["maximum", "minimum", "floor_div", "bitwise_right_shift"])
def test_so_is_a_run_time_scalar(backend, op):
    @pypto.jit
    def kernel(x: pypto.Tensor(), n: pypto.Tensor()):
        x[:] = UNFIT[op](x, n[0])

    kernel(x := torch.tensor([-9, 9], dtype=torch.int8), torch.tensor([2]))
    wanted = {"maximum": [2, 9], "minimum": [-9, -2], "floor_div": [-5, 4]}
    assert x.tolist() == wanted.get(op, [-3, 2])
    with pytest.raises(PyptoRtError, match=f"{op}: -?257 is outside the range of DT_INT8"):
        kernel(x, torch.tensor([257]))


WITH_INTEGERS = [
    *((op, op) for op in (operator.add, operator.sub, operator.mul, operator.mod)),
    *((lambda x, n, op=op: op(n, x),) * 2 for op in (operator.add, operator.sub, operator.mul)),
    *(
        (getattr(pypto, name), getattr(torch, name))
        for name in [
            "fmod",
            "bitwise_and",
            "bitwise_or",
            "bitwise_xor",
            "bitwise_left_shift",
            "pow",
        ]
    ),
    (pypto.floor_div, operator.floordiv),
    (pypto.ceil_div, lambda x, n: -(-x // n)),
    (pypto.gcd, lambda x, n: x.gcd(x.new_tensor(n))),
    (lambda x, n: pypto.remainder(n, x), lambda x, n: n % x),
    (lambda x, n: pypto.bitwise_right_shift(n, x), lambda x, n: n >> x),
    (lambda x, n: pypto.where(x > 0, x, n), lambda x, n: x.where(x > 0, n)),
    (lambda x, n: pypto.where(x > 0, n, x), lambda x, n: x.where(x <= 0, n)),
    (lambda x, n: x.pad((0, 1), value=n), lambda x, n: torch.cat([x, x.new_tensor([n])])),
    (operator.truediv, operator.truediv),
    (operator.floordiv, lambda x, n: (x // n).float()),
]


@pytest.mark.parametrize("whole", [3.0, np.float32(3), pypto.Element(pypto.DT_FP16, 3)], ids=repr)
@pytest.mark.parametrize("dtype", ["INT16", "INT64"])
def test_a_whole_float_is_that_integer_to_an_integer_tensor(backend, dtype, whole):
    x = torch.tensor([-7, 1, 9, 100], dtype=getattr(torch, dtype.lower()))
    results = run_all(lambda t: [op(t, whole) for op, _ in WITH_INTEGERS], data(x, dtype))
    for result, (_, oracle) in zip(results, WITH_INTEGERS, strict=True):
        expected = oracle(x, 3)
        assert dt(result.dtype) == pypto.from_torch(expected).dtype
        assert result.values.tolist() == expected.tolist()


def test_a_whole_float_loses_no_digits_and_wraps_like_an_int(backend):
    operands = data([2**62 + 1], "INT64"), data([1], "INT8")
    results = run(lambda a, b: [a - 2.0**62, b + 257.0], *operands)
    assert lists(results) == [[1], [2]]


USES = [
    operator.mul,
    operator.lt,
    operator.pow,
    pypto.maximum,
    pypto.lrelu,
    lambda x, q: q - x,
    lambda x, q: q / x,
    lambda x, q: pypto.where(x > 0, x, q),
    lambda x, q: pypto.full([4], q, x.dtype),
    lambda x, q: pypto.pad(x, (0, 2), value=q),
    lambda x, q: pypto.axpy_(x.clone(), x, q),
]


@pytest.mark.parametrize("use", USES)
def test_a_truncated_quotient_is_no_float(use):
    @pypto.jit
    def kernel(x: pypto.Tensor([pypto.DYNAMIC])):
        share = 1 / x.shape[0]
        use(x[0:4], share)

    with pytest.raises(PyptoError, match=r"(?s)truncated.*t \* a / b"):
        kernel(torch.ones(4))


def test_a_quotient_serves_where_no_fraction_is_meant(backend):
    def uses(x, t):
        n = t[0]
        return [x * (n // 2), x * (4 * n / 2), x * (n / 2 * 2), t * (n / 2), x * n / 2]

    assert lists(run(uses, data([1]), data([7], "INT32"))) == [[3], [14], [6], [21], [3.5]]
