"""Python inside a kernel of the jit form."""

import contextlib
import dataclasses
import functools
import linecache
import subprocess
import sys

import pytest
import torch
from forms import run
from torch.testing import assert_close

import pypto
from pypto import DT_FP32, Tensor, is_loop_begin, is_loop_end, loop
from pypto.error import FeError, ParserError

pytestmark = pytest.mark.usefixtures("backend")


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def jit(body, *tensors, **options):
    run("jit", body, *tensors, **options)


@pytest.mark.parametrize("flag", [0, 1, 2])
def test_names_have_the_value_from_the_side_taken(flag):
    def body(flags, x, out):
        if flags[0] == 0:
            t, n, step = x + 1.0, 2, 1
        elif flags[0] == 1:
            t, n, step = x * 2.0, 4, 2
        else:
            t, n, step = x, 3, 2
        for i in loop(0, n, step):
            out[i:] = t[i : i + 1]

    x, out = torch.randn(4), torch.zeros(4)
    jit(body, ints(flag), x, out)
    wanted = [(x + 1) * ints(1, 1, 0, 0), 2 * x * ints(1, 0, 1, 0), x * ints(1, 0, 1, 0)]
    assert_close(out, wanted[flag])


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_assignment_carries_tensors_and_integers(rows):
    def body(x, out, count):
        acc, n = pypto.ones(1, 8), 10
        for i in loop(x.shape[0]):
            acc += x[i : i + 1]
            n = n + i
        out[:], count[0] = acc, n

    x, out, count = torch.randn(rows, 8), torch.empty(1, 8), ints(0)
    jit(body, x, out, count, dynamic=[0])
    assert_close(out, 1 + x.sum(0, True))
    assert count.item() == 10 + sum(range(rows))


def test_a_carried_name_leaves_its_first_value_and_its_parameter_alone():
    def body(x, out):
        first = x
        for _ in loop(3):
            previous = x
            x = x + first
        out[:] = pypto.concat([x, previous, first], 0)

    x, out = torch.ones(2), torch.empty(6)
    jit(body, x, out)
    assert out.tolist() == [4, 4, 3, 3, 1, 1] and x.tolist() == [1, 1]


@pytest.mark.parametrize("rows", [1, 4])
def test_a_name_that_the_first_iteration_sets_is_carried(rows):
    def body(x, out):
        for i in loop(x.shape[0]):
            if is_loop_begin(i):
                best, seen = x[i : i + 1], 1
            else:
                best, seen = pypto.maximum(best, x[i : i + 1]), seen + 1
            if is_loop_end(i):
                best = pypto.cast(best + seen, pypto.DT_FP16)
                out[:] = best

    x, out = torch.randn(rows, 8), torch.empty(1, 8).half()
    for dynamic in ([], [0]):
        jit(body, x, out.zero_(), dynamic=dynamic)
        assert_close(out, (x.amax(0, True) + rows).half())


def test_a_name_is_carried_through_every_factor_of_loop_unroll():
    def body(x, out):
        total = pypto.zeros(1, 8)
        for i, k in pypto.loop_unroll(x.shape[0], unroll_list=[4, 2]):
            tile = x[i : i + k]
            total = total + pypto.sum(tile, 0, True)
        out[:] = total

    x, out = torch.randn(13, 8), torch.empty(1, 8)
    jit(body, x, out, dynamic=[0])
    assert_close(out, x.sum(0, True))


@pytest.mark.parametrize("dynamic", [(), (0,)])
def test_what_one_factor_of_loop_unroll_leaves_does_not_conflict_in_the_next(dynamic):
    def body(x, trips, out):
        for i, k in pypto.loop_unroll(x.shape[0], unroll_list=[4, 2]):
            for j in loop(trips[0]):
                tile = x[i : i + k] * (j + 1)
            if trips[0] > 0:
                doubled = tile * 2.0
            out[i:] = doubled

    x, out = torch.randn(9), torch.empty(9)
    jit(body, x, ints(3), out, dynamic=dynamic)
    assert_close(out, 6 * x)


def test_an_assignment_that_is_compiled_away_changes_nothing():
    def body(x, out):
        rows = 2
        for i in loop(2):
            if x.dtype != DT_FP32:
                x, out, rows = None, None, 0
            pypto.assemble(pypto.view(x, [rows, 8], [i * rows, 0]), [i * rows, 0], out)

    x, out = torch.randn(4, 8), torch.empty(4, 8)
    jit(body, x, out)
    assert torch.equal(out, x)


def test_rebinding_a_cache_to_its_update_keeps_it_in_place():
    def body(cache, index, rows):
        for i in loop(2):
            cache = pypto.scatter_update(cache, -2, index[i : i + 1], rows[i : i + 1])

    cache, rows = torch.zeros(3, 8), torch.randn(2, 8)
    jit(body, cache, ints([2], [0]), rows)
    assert torch.equal(cache, torch.stack([rows[1], torch.zeros(8), rows[0]]))


def test_temporaries_may_conflict_if_nothing_reads_them():
    def body(flags, x, out):
        t = "text"
        for i in loop(2):
            if flags[i]:
                t = x[0:2]
                out[0:] = t
            else:
                t = flags[0]
            del t

    x, out = torch.randn(4), torch.zeros(2)
    jit(body, ints(0, 1), x, out)
    assert torch.equal(out, x[:2])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: x[0:2], lambda x: x[0:3]),
        (lambda x: x, lambda x: pypto.cast(x, pypto.DT_FP16)),
        (lambda x: x, lambda x: 1),
        (lambda x: 1.0, lambda x: 2.0),
        (lambda x: [1], lambda x: [2]),
    ],
)
def test_reading_a_name_that_conflicts_is_refused(first, second):
    def branching(flags, x):
        if flags[0]:  # noqa: SIM108
            value = first(x)
        else:
            value = second(x)
        print(value)

    def looping(flags, x):
        value = first(x)
        for _ in loop(flags[0]):
            print(value)
            value = second(x)

    for body in (branching, looping):
        with pytest.raises(FeError, match="Conflicted var value"):
            jit(body, ints(1), torch.zeros(4))


def test_whether_a_name_is_none_cannot_depend_on_the_path():
    def body(flags, x):
        result = None
        if flags[0]:
            result = x + 1.0
        if result is not None:
            x[:] = result

    with pytest.raises(FeError, match="Conflicted var result"):
        jit(body, ints(0), torch.zeros(4))


@pytest.mark.parametrize("flag", [0, 1])
def test_a_parameter_that_is_chosen_at_run_time_is_read_and_written(flag):
    def body(flags, a, b):
        (a if flags[0] else b)[:] = (b if flags[0] else a) + 10.0

    a, b = torch.ones(2), torch.zeros(2)
    jit(body, ints(flag), a, b)
    assert (a[0], b[0]) == ((10, 0) if flag else (1, 11))


def test_operators_and_builtins_work_on_scalars():
    def body(out):
        for i in loop(6):
            row = [i > 1 and i < 4, i < 1 or i == 5, not i, 1 < i <= 3, 7 if i % 2 else i]
            for k, value in enumerate([*row, min(i, 2), max(3, i), min([4, i, 5])]):
                out[i, k] = value
        zero, one = 0, 1
        assert (zero or "a", one and [], not zero) == ("a", [], True)
        assert (min(2.5, 3), max("a", "b", key=ord)) == (2.5, "b")

    out = torch.zeros(6, 8, dtype=torch.int32)
    jit(body, out)
    assert out.tolist() == [
        [
            1 < i < 4,
            i in (0, 5),
            not i,
            1 < i <= 3,
            7 if i % 2 else i,
            min(i, 2),
            max(3, i),
            min(4, i),
        ]
        for i in range(6)
    ]


def test_a_concrete_scalar_becomes_an_int_when_assigned():
    def body(out):
        n = pypto.SymbolicScalar(3) + 1
        n.as_variable()
        assert isinstance(n, int) and n / 8 == 0.5
        out[0] = n.min(out[0])

    out = ints(9)
    jit(body, out)
    assert out.item() == 4


def test_compile_time_loops_keep_break_continue_and_else():
    def body(out):
        for i in loop(2):
            seen, k = [], 0
            while True:
                k += 1
                if k == 2:
                    continue
                if k > 3:
                    break
                seen.append(k)
            for value in seen:
                out[i] = out[i] + value
            else:
                out[i] = out[i] * 10

    out = ints(0, 1)
    jit(body, out)
    assert out.tolist() == [40, 50]


def test_jumps_out_of_run_time_control_flow_are_refused():
    def helper(flags):
        if flags[0]:
            return 1
        return 2

    def continuing(flags):
        for _ in loop(1):
            continue

    def breaking(flags):
        for _ in range(2):
            if flags[0]:
                break

    def returning(flags):
        if flags[0]:
            return

    for body in (continuing, breaking, returning, lambda flags: helper(flags)):
        with pytest.raises(FeError, match=r"continue|break|[Rr]eturn"):
            jit(body, ints(1))


def test_range_of_a_run_time_value_is_refused():
    def body(n):
        for _ in range(n[0]):
            pass

    with pytest.raises(FeError, match="not concrete"):
        jit(body, ints(1))


def total_of(x, scale=1.0):
    total = pypto.zeros(1)
    for i in loop(x.shape[0]):
        if i != 1:
            total = total + x[i : i + 1] * scale
    return total


def passing_through(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


class Base:
    def total(self, x):
        return total_of(x)


class Summer(Base):
    __private = 1.0

    def __init__(self, x=None):
        self.result = x and total_of(x)

    def total(self, x):
        return super().total(x) * self.__private if Summer else None

    def __call__(self, x):
        return total_of(x)

    @classmethod
    def of(cls, x):
        return cls(x).result


@pytest.mark.parametrize(
    "callee",
    [
        total_of,
        functools.partial(total_of, scale=1.0),
        passing_through(total_of),
        pypto.options(vec_tile_shapes=[8])(total_of),
        torch.no_grad()(total_of),
        pypto.frontend.function(total_of),
        pypto.frontend.function()(total_of),
        pypto.operation.op_wrapper(total_of),
        Summer().total,
        Summer(),
        Summer.of,
        *[lambda x: None, lambda x: next(map(total_of, [x]))][1:],
    ],
)
def test_the_rules_hold_in_whatever_a_kernel_calls(callee):
    def body(x, out):
        out[:] = callee(x)

    out = torch.zeros(1)
    jit(body, torch.tensor([1.0, 2.0, 4.0]), out)
    assert out.item() == 5


def test_nonlocal_assignments_are_carried():
    def repeat(count, action):
        for i in loop(count):
            action(i)

    def body(x, out):
        total, calls = pypto.zeros(1), 0

        def add(i):
            nonlocal total, calls
            total, calls = total + x[i : i + 1], calls + 1

        repeat(2, add)
        for i in loop(3):
            if i == 2:
                add(i)
        out[:] = total * calls

    out = torch.zeros(1)
    jit(body, torch.tensor([1.0, 2.0, 4.0]), out)
    assert out.item() == 21


def test_a_loop_may_be_wrapped_in_other_iterators():
    def rows(x):
        for i in loop(x.shape[0]):
            yield x[i : i + 1]

    def body(x, out):
        total = pypto.zeros(1)
        for _, row in enumerate(rows(x)):
            total = total + row
        out[:] = total

    out = torch.zeros(1)
    jit(body, torch.tensor([1.0, 2.0, 4.0]), out)
    assert out.item() == 7


def test_other_statements_are_ordinary_python():
    def body(out):
        import math

        @dataclasses.dataclass
        class Config:
            size: int = 2 if math.pi > 3 else 3

        for i in loop(2):
            with contextlib.suppress(KeyError):
                value = {}["missing"]
            try:
                value = int("x")
            except ValueError:
                value = (size := Config().size) and size * 2
            match value:
                case 4:
                    out[i] = int(f"{value}{size}")

    out = ints(0, 0)
    jit(body, out)
    assert out.tolist() == [42, 42]


def test_a_marked_function_has_its_annotations_checked():
    @pypto.frontend.function
    def double(t: Tensor([4], DT_FP32)):
        return t * 2.0

    def body(x):
        x[:] = double(x)

    with pytest.raises(FeError, match="does not match the shape"):
        jit(body, torch.zeros(5))


def without_source(text):
    namespace = {"pypto": pypto}
    exec(text, namespace)
    return namespace["body"]


def test_a_function_without_source_runs_where_that_is_safe():
    body = without_source("""
def body(x, out):
    for i in pypto.loop(3):
        t = x[i : i + 1]
        if pypto.cond(i != 1):
            out[:] = out + t
""")
    out = torch.zeros(1)
    jit(body, torch.tensor([1.0, 2.0, 4.0]), out)
    assert out.item() == 5


@pytest.mark.parametrize("statement", ["t = t + x", "n += 1", "if i > 0: pass"])
def test_a_function_without_source_is_refused_where_it_needs_it(statement):
    body = without_source(f"def body(x):\n t, n = x, 0\n for i in pypto.loop(3):\n  {statement}")
    with pytest.raises(FeError, match=r"source .*not available"):
        jit(body, torch.zeros(1))


def test_a_notebooks_cells_have_source_and_may_be_run_again(monkeypatch):
    namespace = {"pypto": pypto}

    def cell(text):
        """As IPython runs one: under a name that only `linecache` knows."""
        name = f"<ipython-input-{hash(text)}>"
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
        exec(compile(text, name, "exec"), namespace)

    cell("def step(n, i):\n    if i > 1:\n        n += i\n    return n")
    cell(
        "@pypto.jit\ndef kernel(x: pypto.Tensor()):\n    n = 0\n"
        "    for i in pypto.loop(4):\n        n = step(n, i)\n    x[0] = n"
    )
    namespace["kernel"](x := ints(0))
    assert x.item() == 5
    cell("def step(n, i):\n    if i < 3:\n        n += i\n    return n")
    namespace["kernel"](x)
    assert x.item() == 3


@pytest.mark.sampled(cases=1)
def test_a_program_given_on_the_command_line_has_source(backend):
    if backend == "cpu":
        pytest.skip("starting Python once is enough")
    program = """
import pypto, torch
@pypto.jit
def kernel(x: pypto.Tensor()):
    n = 0
    for i in pypto.loop(4):
        n += i
    x[0] = n
x = torch.zeros(1, dtype=torch.int32)
kernel(x)
print(x.item())
"""
    assert subprocess.check_output([sys.executable, "-c", program, "extra"], text=True) == "6\n"


def test_in_the_older_dialect_a_type_may_depend_on_the_path():
    def body(x, out):
        for i in loop(2):
            if i == 0:
                piece, scale = x[0:1], 2.0
            else:
                piece, scale = x[1:3], 3.0
            out[i:] = piece * scale

    run("old jit", body, torch.ones(3), out := torch.zeros(3))
    assert out.tolist() == [2, 3, 3]


def returns(x: Tensor()):
    return


def breaks(x: Tensor()):
    for _ in range(2):
        break


def continues(x: Tensor()):
    for _ in range(2):
        continue


def packs(x: Tensor(), *rest):
    pass


def packs_keywords(x: Tensor(), **rest):
    pass


def rebinds(c: Tensor()):
    c = c + 1.0


def fails(x: Tensor()):
    x[:] = missing  # noqa: F821


@pytest.mark.parametrize(
    ("body", "text", "line"),
    [
        (returns, "Return statements are not allowed", 1),
        (breaks, "Break is not supported by the PTO parser", 2),
        (continues, "Continue is not supported by the PTO parser", 2),
        (packs, "F00005.*Variable-length arguments", 0),
        (packs_keywords, "F00005.*Keyword argument packing", 0),
        (rebinds, "Input tensor 'c' cannot be reassigned", 1),
        (fails, "name 'missing' is not defined", 1),
    ],
)
def test_the_older_dialect_refuses_at_the_call(body, text, line, capsys):
    kernel = pypto.jit(new_ir=False)(body)
    with pytest.raises(FeError):
        kernel(None)
    with pytest.raises(ParserError, match=text) as caught:
        kernel(torch.zeros(2))
    printed = capsys.readouterr().out
    assert caught.value.node.lineno == body.__code__.co_firstlineno + line
    assert f"{__file__}:{caught.value.node.lineno}" in printed and "^" in printed
