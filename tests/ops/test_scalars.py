"""Numbers that do not suit the tensor which they meet."""

import math
import operator

import pytest
import torch
from ops.harness import bare, data, run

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
