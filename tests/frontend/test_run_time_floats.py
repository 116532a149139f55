"""A float that a kernel only computes with is passed by the launch.

One oracle is plain Python. The other is the same kernel with the float as a constant.
"""

import collections
import copy
import dataclasses
import functools
import logging
import math
import operator
import struct
from types import SimpleNamespace as Bag

import numpy as np
import pytest
import torch

import pypto
from pypto import Tensor
from pypto.runtime import hooks
from pypto.runtime.jit import JitCallableWrapper

RATE = 0.5
TABLE = {0.5: 1.0, 2.0: 7.0, -0.25: 3.0, 1.0: 5.0, 3: 4.0, 4: 9.0}
ITEMS = [1.0, 4.0, 2.0, 8.0, 5.0, 7.0]
Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def traces(monkeypatch):
    """The functions of all traces."""
    found = []
    session = hooks.Session(on_trace=lambda tracing: found.append(tracing.traced.function))
    monkeypatch.setattr(hooks, "session", session)
    return found


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


def same_bits(a, b):
    """Any NaN counts as any other."""
    a, b = (torch.where(x != x, math.nan, x.double()).view(torch.int64) for x in (a, b))
    return torch.equal(a, b)


def test_an_optimiser_is_traced_once_for_all_its_rates(backend, traces, monkeypatch):
    @pypto.jit
    def adamw(p: Tensor(), g: Tensor(), m: Tensor(), v: Tensor(), group, step, eps=1e-8):
        lr, (beta1, beta2) = group["lr"], group["betas"]
        assert lr > 0 and 0 <= beta1 < 1
        if group["weight_decay"] != 0:
            p[:] = p * (1 - lr * group["weight_decay"])
        m[:] = beta1 * m + (1 - beta1) * g
        v[:] = beta2 * v + (1 - beta2) * g * g
        scale = pypto.sqrt(v) / math.sqrt(1 - beta2**step) + eps
        p[:] = p + -lr / (1 - beta1**step) * m / scale

    p, m, v = torch.randn(3, 20), torch.zeros(3, 20), torch.zeros(3, 20)
    optimiser = torch.optim.AdamW([expected := p.clone()], weight_decay=0.1)
    [group] = optimiser.param_groups
    for step in range(1, 8):
        group.update(lr=0.1 / step, betas=(0.9 - step / 50, 0.99), eps=step * 1e-3)
        expected.grad = torch.randn(3, 20)
        optimiser.step()
        adamw(p, expected.grad, m, v, group, step, eps=step * 1e-3)
        torch.testing.assert_close(p, expected)
        if step == 2:  # The int has now been seen to change.
            monkeypatch.setattr(JitCallableWrapper, "_call", None)
    entries = JitCallableWrapper._kernel_module_cache.values()
    assert len(traces) == 2
    assert len({x.kernel.executable for x in entries if x.kernel.traced.function in traces}) == 1


def operations(x, s):
    dtype = x.dtype
    typed = pypto.Element(dtype, s)
    yield from (x + s, s - x, s * x, x / s, s / x, pypto.maximum(x, s), pypto.clip(x, -s, typed))
    yield pypto.full(x.shape, s, dtype) + x
    yield pypto.where(x >= s, x, typed)
    yield pypto.where(x == s, typed, x)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str
)
def test_the_bits_are_those_of_a_constant(backend, dtype, traces, exhaustive):
    def body(x, out, s):
        for k, result in enumerate(operations(x, s)):
            out[k:, :] = result

    @pypto.jit
    def passed(x: Tensor(), out: Tensor(), s):
        body(x, out, s)

    @pypto.jit
    def constant(x: Tensor(), out: Tensor(), text):
        body(x, out, float(text))

    # The first is rounded otherwise to 16 bits if it does not go by way of FP32.
    values = [
        1 + 2**-8 + 2**-11 * (dtype is torch.float16) - 2**-8 * (dtype is torch.float16) + 2**-30,
        1e-40,
        -0.0,
    ]
    values += [0.1, 1.0, -1.0, 0.0, 1e39, 7e4, -math.inf, math.nan, 5e-324] * (
        exhaustive or backend == "interpreter"
    )
    x = torch.cat([torch.randn(17), torch.tensor([0.0, -0.0, 1, 0.1, 1e-40, math.inf])])[None].to(
        dtype
    )
    for value in values:
        passed(x, got := torch.zeros(10, 23, dtype=dtype), value)
        constant(x, expected := torch.zeros(10, 23, dtype=dtype), repr(value))
        assert same_bits(got, expected), value
    assert [function.name for function in traces].count("passed") == 1


def test_a_sum_has_the_order_that_it_has_with_a_constant(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")

    @pypto.jit
    def kernel(x: Tensor(), y: Tensor(), s):
        s = float(s)  # A text gives a constant.
        return pypto.sum(x * s, 1), pypto.sum(pypto.tanh(y * s + s) * s - pypto.exp(y / s) * s, 1)

    x, y = torch.randn(2, 4, 1000)
    for s in 0.3, 1.0:
        assert all(map(torch.equal, kernel(x, y, s), kernel(x, y, repr(s))))


def test_operations_take_their_parameters_at_run_time(backend, traces):
    @pypto.jit
    def kernel(x: Tensor([pypto.DYNAMIC, 8]), out: Tensor([pypto.DYNAMIC, 8]), eps, slope, power):
        for i in pypto.loop(0, x.shape[0], 4):
            tile = pypto.lrelu(pypto.rms_norm(x[i : i + 4, :], epsilon=eps), slope)
            out[i:, :] = pypto.abs(tile) ** power

    for rows, eps, slope, power in (5, 0.5, 0.1, 1.5), (9, 0.25, 0.3, 2.5), (3, 2.0, 1.0, 0.7):
        x = torch.randn(rows, 16)[:, 3:11].contiguous()
        kernel(x, out := torch.empty(rows, 8), eps, slope, power)
        normed = torch.nn.functional.rms_norm(x, [8], eps=eps)
        torch.testing.assert_close(
            out, torch.nn.functional.leaky_relu(normed, slope).abs() ** power
        )
    assert len(traces) == 1
    with pytest.raises(pypto.error.PyptoError, match=r"non-negative slope, but got -1.0"):
        kernel(x, out, eps, -1.0, power)


TORCH_STYLE = {
    "layer_norm": lambda f, x, s: f.layer_norm(x, [8], eps=s),
    "rms_norm": lambda f, x, s: f.rms_norm(x, [8], eps=s),
    "normalize": lambda f, x, s: f.normalize(x, 3 + s, eps=s),
    "activations": lambda f, x, s: f.softplus(f.leaky_relu(f.elu(x, s), s), beta=s),
    "attention": lambda f, x, s: f.scaled_dot_product_attention(x, x, x, scale=s),
    "methods": lambda f, x, s: x.clamp(min=-s).masked_fill(x > s, s).lerp(x, s).add(x, alpha=s),
    "remainders": lambda f, x, s: x.addcdiv(x, x + 9, value=s) + x.fmod(9 + s) + x % (9 + s),
}


@pytest.mark.parametrize("name", TORCH_STYLE)
def test_whole_tensors_in_the_style_of_torch(name, interpreted, traces):
    @pypto.jit
    def kernel(x: Tensor([pypto.DYNAMIC, 8]), s):
        return TORCH_STYLE[name](pypto, x, s)

    for s in 0.3, 0.8, 2.0:
        x = torch.randn(5, 8)
        torch.testing.assert_close(kernel(x, s), TORCH_STYLE[name](torch.nn.functional, x, s))
    assert len(traces) == 1


def test_floats_follow_the_strides_among_the_words_of_a_launch(backend):
    @pypto.jit
    def kernel(x: Tensor([pypto.DYNAMIC, 8]), a, *, b=1.0):
        return x * a + b

    for rows in 3, 4, 5:
        x = torch.randn(rows, 8 * rows)[:, 2:10]
        assert torch.equal(kernel(x, rows / 3, b=-rows / 7), x * (rows / 3) - rows / 7)


def test_operations_that_specialise_on_a_float_still_do(interpreted):
    @pypto.jit
    def power(x: Tensor(), out: Tensor(), exponent):
        out[:] = x**exponent

    @pypto.jit
    def scale(x: Tensor(), out: Tensor(), factor):
        out[:] = x * factor

    x, n = torch.tensor([-math.inf, -0.0, 1.1, 3.3]), torch.tensor([1, 2, 3], dtype=torch.int32)
    for exponent in 1.5, 0.5, 3.0, 2.5:
        power(x, out := torch.empty(4), exponent)
        torch.testing.assert_close(out, x**exponent, equal_nan=True)
    for factor in 2.0, 3.0:
        scale(n, out := torch.empty_like(n), factor)
        assert out.tolist() == [factor, 2 * factor, 3 * factor]
    with pytest.raises(pypto.error.PyptoError, match=r"cannot combine DT_INT32 with the float 2.5"):
        scale(n, out, 2.5)


@dataclasses.dataclass
class Box:
    value: float

    def __float__(self):
        return float(self.value)

    def __rmul__(self, other):
        return other + self.value


def caught(s):
    try:
        return 1 / (s - 1)
    except ZeroDivisionError:
        return 9.0


def matched(s):
    match s:
        case 2.0:
            return 5.0
    return 1.0


def updated(s):
    box = Box(s)
    box.value *= 2
    s += box.value
    return s


exec("def sourceless(s): return s + 1.5")
cached = functools.cache(lambda s: s * 3.0)

COMPUTED = {
    "arithmetic": lambda s: -(s + 1) * (2 - s) / 3 + abs(s) ** 1.5 + s % 0.3 + s // 0.2 + (+s),
    "maths": lambda s: math.exp(s) + math.cos(s) + math.pow(2, s) + float(s) + round(s, 1),
    "numpy": lambda s: np.tanh(s) * np.float32(s) + np.float16(3) * s,
    "extremes": lambda s: max(s, 0.75) + min([s, 1.5, 2 * s]),
    "operator": lambda s: operator.mul(s, s),
    "types": lambda s: s * isinstance(s, float) + (type(s) is float) + 2 * (s is None),
    "same outcome": lambda s: (
        s if s and -5 < s != 7 and math.isfinite(s) and int(s / 9) == 0 else 0.0
    ),
    "containers": lambda s: [*{"a": (s, 1)}.values()][0][0] + dict(a=s)["a"] + next(iter([s])),  # noqa: C408, RUF015
    "records": lambda s: Pair(s, 1).first + Box(s).value + Bag(s=s).s,
    "updates": updated,
    "closure": lambda s: functools.partial(lambda a, b: a * b + s, s)(2),
    "reduce": lambda s: functools.reduce(lambda a, b: a * s + b, [1, 2, 3]),
}
INSPECTED = {
    "branch": lambda s: 1.0 if s > 0.75 else 2.0,
    "truth": lambda s: (s - 1 or 5.0) + (not s - 2),
    "int": lambda s: int(s) + round(s * 3) + math.floor(s) + divmod(s, 1)[1],
    "mixed extreme": lambda s: isinstance(min(s, 1), int),
    "complex": lambda s: isinstance(s**0.5, complex),
    "exception": caught,
    "text": lambda s: float(f"{s}"),
    "percent": lambda s: float("%f" % s),  # noqa: UP031
    "percent of a tuple": lambda s: float("%f%s" % (s, "")),  # noqa: UP031
    "format": lambda s: float("{}".format(s)),  # noqa: UP032
    "str": lambda s: float(str([s])[1:-1]),
    "method": lambda s: s.is_integer(),
    "real": lambda s: s.real,
    "key": lambda s: TABLE[0.5] + TABLE[s],
    "get": lambda s: TABLE.get(2 * s, 0.0),
    "own key": lambda s: {s: 1.0}.get(0.5, 2.0),
    "set": lambda s: len({s, 0.5}),
    "in": lambda s: s in (0.5, 1.0),
    "holds": lambda s: 0.5 in [s],
    "lists": lambda s: [s] < [0.75],
    "sum": lambda s: sum([s, 1]),
    "sum of a generator": lambda s: sum(s for _ in range(2)),
    "all": lambda s: all(map(lambda k: s - k, [1, 2])),  # noqa: C417
    "sort key": lambda s: sorted([2.0, 1.0, 0.0], key=lambda k: s if k else 0.75)[0],
    "sorted": lambda s: sorted([s, 0.75])[0],
    "count": lambda s: [s].count(0.5),
    "match": matched,
    "array": lambda s: np.array(s).item(),
    "torch": lambda s: torch.tensor(s).item(),
    "struct": lambda s: struct.pack("d", s)[7],
    "copy": lambda s: copy.deepcopy(Box(s)).value,
    "object": lambda s: float(Box(s)),
    "reflected": lambda s: s * Box(1.0),
    "sourceless": lambda s: sourceless(s),  # noqa: F821
    "cached": lambda s: cached(s),
    "element": lambda s: getattr(pypto.Element(pypto.DT_FP32, s), "value"),  # noqa: B009
}


def results(function, values, *others):
    @pypto.jit
    def kernel(out: Tensor(), *args):
        out[:] = pypto.full([1], function(*args), pypto.DT_DOUBLE)

    for value in values:
        kernel(out := torch.zeros(1, dtype=torch.float64), value, *others)
        yield out.item()


@pytest.mark.parametrize("name", [*COMPUTED, *INSPECTED])
def test_python_gives_its_own_result_for_each_value(name, interpreted, traces):
    function, values = (COMPUTED | INSPECTED)[name], [0.5, 2.0, -0.25, 1.0, 0.5]
    assert list(results(function, values)) == [float(function(s)) for s in values]
    assert (len(traces) == 1) == (name in COMPUTED)


INTS = {
    "power": lambda n, s: 1 - s ** (n + 1) + s * min(1.0, n / 4) + (type(n) is int),
    "range": lambda n, s: s**n + len(range(n)),
    "index": lambda n, s: s**n + ITEMS[n],
    "slice": lambda n, s: s**n + len(ITEMS[:n]) + len([1, 2, 3, 4, 5][n:]),
    "key": lambda n, s: s**n + TABLE.get(n, 0.0),
    "repeat": lambda n, s: s**n + len([0] * n),
    "text": lambda n, s: s**n + len("a" * n),
    "enumerate": lambda n, s: s**n + next(enumerate("a", n))[0],
    "method": lambda n, s: s**n + n.bit_length(),
    "branch": lambda n, s: s**n + (1 if n % 2 else 2),
}


@pytest.mark.parametrize("name", INTS)
def test_an_int_that_changes_may_be_part_of_a_float(name, interpreted, traces):
    function, values = INTS[name], [1, 2, 3, 4, 5, 1]
    assert list(results(function, values, 0.9)) == [function(n, 0.9) for n in values]
    assert name != "power" or len(traces) == 2


def test_an_int_that_changes_is_still_a_shape_a_bound_and_a_first_value(interpreted):
    @pypto.jit
    def kernel(out: Tensor(), shape, bound, first, s):
        factor = s**shape * s**bound * s**first
        for _ in pypto.loop(bound):
            first = first + 1
        out[:] = pypto.sum(pypto.full([shape], factor, pypto.DT_FP32), 0) + first

    for a, b, c in (2, 2, 2), (3, 3, 3), (4, 3, 3), (3, 4, 3), (3, 3, 4):
        kernel(out := torch.zeros(1), a, b, c, 2.0)
        assert out.item() == a * 2 ** (a + b + c) + b + c


def test_numpy_floats_keep_their_own_arithmetic(interpreted, traces):
    def function(s):
        return s / 3 + isinstance(s, np.float32)

    values = [kind(x) for x in (0.1, 0.7) for kind in (np.float32, np.float64, float)]
    assert list(results(function, values)) == [float(function(s)) for s in values]
    assert len(traces) == 3


def test_a_global_is_a_constant_until_it_changes(interpreted, traces, monkeypatch):
    @pypto.jit
    def kernel(x: Tensor(), layer):
        x[:] = x * RATE + layer.offset

    for rate, offset, count in (0.5, 1.0, 1), (0.5, 2.0, 1), (3.0, 2.0, 2), (4.0, 5.0, 2):
        monkeypatch.setitem(globals(), "RATE", rate)
        kernel(x := torch.ones(1), Bag(offset=offset))
        assert (x.item(), len(traces)) == (rate + offset, count)
    assert [len(function.floats) for function in traces] == [1, 2]


def test_floats_that_are_unpacked(interpreted, traces):
    def weighted(a, b, c=0.0, d=0.0):
        return a + 10 * b + 100 * c + 1000 * d

    @pypto.jit
    def kernel(x: Tensor(), listed, pair, **named):
        a, b = listed
        x[:] = x * weighted(*pair, **named) + (a - b)

    for s, key, count in (1.0, "c", 1), (2.0, "c", 1), (2.0, "d", 2):
        kernel(x := torch.ones(1), [s, 3 * s], Pair(s, s + 1), **{key: s + 2})
        assert (x.item(), len(traces)) == (weighted(s, s + 1, **{key: s + 2}) - 2 * s, count)


def test_a_field_that_is_also_read_unobserved_is_guarded(interpreted):
    boxes = [Box(1.0), Box(2.0)]
    for function in lambda b: b.value + float(b), lambda b: float(b) + b.value:
        assert list(results(function, boxes)) == [2, 4]


def test_a_float_that_the_kernel_shows_or_keeps_is_not_stale(interpreted, capsys, caplog):
    state = Bag(log=[], total=0.0)

    def late(s):
        state.table = table = {}
        table["s"] = [s]

    def add(s):
        state.total += s

    shows = print, lambda s: logging.warning("%s", s), lambda s: state.log.append(s)
    for function in *shows, late, add, lambda s: setattr(state, "s", -s):
        assert list(results(lambda s, f: f(s) or s, [1.0, 2.0], function)) == [1, 2]
    assert capsys.readouterr().out.split() == caplog.messages == ["1.0", "2.0"]
    assert vars(state) == {"log": [1.0, 2.0], "total": 3.0, "table": {"s": [2.0]}, "s": -2.0}


def test_floats_that_happen_to_be_equal_on_two_paths(interpreted):
    @pypto.jit
    def kernel(flag: Tensor(), out: Tensor(), a, b):
        out[:] = out * (a if flag[0] else b)

    kernel(flag := torch.tensor([1]), out := torch.ones(1), 2.0, 2.0)
    assert out.item() == 2
    with pytest.raises(pypto.error.PyptoError, match="Conflicted var"):
        kernel(flag, out, 2.0, 3.0)


def test_arithmetic_that_fails_for_a_later_value_raises_at_its_line(backend):
    @pypto.jit
    def kernel(x: Tensor(), temperature):
        _ = 1 / temperature
        x[:] = x * temperature

    kernel(x := torch.ones(1), 2.0)
    with pytest.raises(pypto.error.PyptoError, match=r"(?s)ZeroDivisionError.*1 / temperature"):
        kernel(x, 0.0)
    assert x.item() == 2
