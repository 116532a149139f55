import copy
import itertools
import operator
import random

import numpy as np
import pytest

from pypto.frontend.jit.numbers import ConcreteInt
from pypto.ir import scalar
from pypto.ir.expr import Sym, expr
from pypto.language.enums import SatStatus
from pypto.language.symbolic import SymbolicScalar, assume, free_symbol

S = SymbolicScalar


def clamp(e, limit):
    return e.max(0).min(limit)


NAMES = {name: S(name) for name in "bimnpqxyz"}
SCOPE = NAMES | {"S": S, "min": S.min, "max": S.max, "clamp": clamp, "np": np}


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("S(10)", "10"),
        ("S(True)", "1"),
        ("S(x)", "x"),
        ("S('k', 5)", "k"),
        ("S('k', 5) + 1", "6"),
        ("x + 8", "(x+8)"),
        ("np.int64(8) - x", "(8-x)"),
        ("x // 2 % y", "((x/2)%y)"),
        ("-x", "(-x)"),
        ("(b >= 2) * (b < 8)", "((b>=2)*(b<8))"),
        ("y & 20", "(y&&20)"),
        ("0 | y", "(0||y)"),
        ("0 & y", "0"),
        ("y | 1", "1"),
        ("~x", "(!x)"),
        ("min(x, 5)", "RUNTIME_Min(x, 5)"),
        ("max(y, z)", "RUNTIME_Max(y, z)"),
    ],
)
def test_printed_form(source, text):
    value = eval(source, SCOPE)
    assert str(value) == repr(value) == f"{value}" == text


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("S(-7) / 2", -3),
        ("S(-7) // 2", -3),
        ("7 // S(-2)", -3),
        ("S(-7) % 2", -1),
        ("7 % S(-2)", 1),
        ("S(10) & 20", 1),
        ("~S(10)", 0),
        ("S(2**63 - 1) + 1", -(2**63)),
        ("S(3) >= 3", 1),
        ("S.tenary(0, x, 4)", 4),
    ],
)
def test_constants_fold_into_literals(source, value):
    result = eval(source, SCOPE)
    assert result.is_immediate() and result.concrete() == int(result) == value


@pytest.mark.parametrize(
    ("source", "kinds"),
    [
        ("S(5)", (True, True, False, False)),
        ("x", (False, False, True, False)),
        ("S('k', 5)", (True, False, True, False)),
        ("x + 1", (False, False, False, True)),
        ("(i + 1) * 16 - i * 16", (True, False, False, True)),
    ],
)
def test_kinds(source, kinds):
    s = eval(source, SCOPE)
    assert (s.is_concrete(), s.is_immediate(), s.is_symbol(), s.is_expression()) == kinds


@pytest.mark.parametrize(
    ("source", "error"),
    [
        *((source, TypeError) for source in ["x + 1.0", "2.0 * x", "x == 1.5", "S(1.5)"]),
        *((source, TypeError) for source in ["np.float32(2) * x", "x.min('a')", "S(1, 2)"]),
        *((source, ValueError) for source in ["x / 0", "x // S(0)", "x % 0", "S(2**64)"]),
        *((source, ValueError) for source in ["int(x)", "bool(x > 1)", "x.concrete()"]),
    ],
)
def test_misuse(source, error):
    with pytest.raises(error):
        eval(source, SCOPE)


def test_other_operands_get_their_turn():
    assert S("x").__add__(object()) is NotImplemented
    assert (S("x") == "x") is False


def test_scalars_serve_as_keys_and_indices():
    table = {S("x") + 1: "symbolic", 4: "four"}
    assert table[1 + S("x")] == table[copy.deepcopy(S("x") + 1)] == "symbolic"
    assert table[S(4)] == "four"
    assert "abc"[S(1)] == "b"


def test_the_trace_may_know_a_value():
    x = S("x")
    token = assume.set(lambda e: 3 if e is x._expr else None)
    try:
        assert (int(x), bool(x), x.is_concrete()) == (3, True, False)
    finally:
        assume.reset(token)


def test_concrete_int_keeps_the_scalar_methods():
    n = ConcreteInt(7)
    assert isinstance(n, int) and repr(n) == "7" and n / 2 == 3.5 and n.as_variable() is None
    assert (n - 9).max(0).concrete() == 0
    assert str(n.min(S("x"))) == "RUNTIME_Min(7, x)"
    assert str(n + S("x")) == "(7+x)"


def test_derived_expressions_print_with_the_names_of_their_symbols():
    n = S._of(scalar.extent("d0").expr, "RUNTIME_GetInputShapeDim(ARG_t,0)")
    valid = S._of(scalar.clamp(n._expr - 16, 0, 8))
    assert str(valid) == str(valid.simplify()) == str(clamp(n - 16, 8))


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("(x - y) - (x - z)", "(z-y)"),
        ("x - y - 16", "((x-y)-16)"),
        ("5 + x", "(x+5)"),
        ("3 * x", "(x*3)"),
        ("x + x", "(x*2)"),
        ("x + 3 - y", "((x-y)+3)"),
        ("5 - x", "(5-x)"),
        ("-(x - y)", "(y-x)"),
        ("x * y + x * z", "((y+z)*x)"),
        ("y * x - z * x", "((y-z)*x)"),
        ("x * 6 / 3", "(x*2)"),
        ("x / 4 / 2", "(x/8)"),
        ("x * 6 % 3", "0"),
        ("(x + 6) % 3", "(x%3)"),
        ("min(x, x)", "x"),
        ("min(max(x, y), y)", "y"),
        ("max(min(x, y), y)", "y"),
        ("min(x + y, x + z)", "(x+RUNTIME_Min(y, z))"),
        ("max(x + y, x + z)", "(x+RUNTIME_Max(y, z))"),
        ("min(x, y) * max(x, y)", "(x*y)"),
        ("max(x, y) * min(x, y)", "(x*y)"),
        ("x <= x", "1"),
        ("x < x", "0"),
        ("x + y < x + z", "(y<z)"),
        ("x + y == x + z", "(y==z)"),
        ("~(x < y)", "(y<=x)"),
        ("~(x <= y)", "(y<x)"),
        ("~(x == y)", "(x!=y)"),
        ("~(x != y)", "(x==y)"),
        *((source, "x") for source in ["~~x", "x & 1", "x | 0", "x & x", "x | x"]),
        *((source, "x") for source in ["x & (x | y)", "x | (x & y)"]),
        ("x & ~x", "0"),
        ("x | ~x", "1"),
        ("~(x & y)", "((!x)||(!y))"),
        ("~(x | y)", "((!x)&&(!y))"),
        ("clamp(clamp(x, 64) - 16, 48)", "RUNTIME_Min(RUNTIME_Max((x-16), 0), 48)"),
        ("clamp(clamp(n - i, 64), 64)", "RUNTIME_Min(RUNTIME_Max((n-i), 0), 64)"),
    ],
)
def test_simplified_form(source, text):
    assert str(eval(source, SCOPE).simplify()) == text


@pytest.mark.parametrize("shift", [17, -1])
def test_an_inner_clamp_that_matters_stays(shift):
    text = str(clamp(clamp(S("x"), 64) - shift, 48).simplify())
    assert "64" in text and "48" in text


@pytest.mark.slow
def test_long_chains_print_and_simplify():
    total = bound = x = S("x")
    for k in range(3000):
        total, bound = total + x - 1, (bound - S("y")).max(k)
    assert str(total).count("x") == 3001 and str(total.simplify()) == "((x*3001)-3000)"
    assert "2999" in str(bound.simplify())
    assert S.check([total == 1, bound > 0]) is SatStatus.UNKNOWN


def test_shared_subterms_are_visited_once():
    doubled = S("x")
    for _ in range(60):
        doubled = doubled + doubled
    assert str(doubled.simplify()) == f"(x*{2**60})"


BINARY = [
    *[operator.add, operator.sub, operator.mul] * 3,
    *[S.min, S.max] * 2,
    *[operator.floordiv, operator.mod, operator.and_, operator.or_],
    *[operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne],
]
INFIX = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: b and abs(a) // abs(b) * (1 if a * b > 0 else -1),
    "%": lambda a, b: b and abs(a) % abs(b) * (1 if a > 0 else -1),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
    "!": operator.not_,
    "neg": operator.neg,
    "min": min,
    "max": max,
    "select": lambda c, a, b: a if c else b,
}


def spelt_value(term, world):
    """The value of a scalar's spelling, which `simplify` rewrites."""
    if not term.args:
        return scalar.evaluate(term.expr, world)
    return int(INFIX[term.op](*(spelt_value(arg, world) for arg in term.args)))


def random_scalars(rng, leaves, count):
    pool = list(leaves)
    for _ in range(count):
        a, b, c = rng.choice(pool), rng.choice(pool), rng.choice(pool)
        b = S(rng.choice([-3, -1, 1, 2, 3, 6])) if rng.random() < 0.3 else b
        op = rng.choice([*BINARY, operator.neg, operator.invert, S.tenary])
        if op in (operator.neg, operator.invert, S.tenary):
            pool.append(op(a, b, c) if op is S.tenary else op(a))
        elif not (b.is_immediate() and not b):
            pool.append(op(a, b))
    return pool


def test_simplify_keeps_values_and_is_idempotent(exhaustive):
    syms = [Sym("u", -9, 9), Sym("v", -9, 9), Sym("w", 0, 9)]
    for seed in range(5000 if exhaustive else 200):
        rng = random.Random(seed)
        worlds = [{sym: rng.randint(sym.lo, sym.hi) for sym in syms} for _ in range(6)]
        for s in random_scalars(rng, [S._of(sym.expr, sym.name) for sym in syms], 14):
            simple = s.simplify()
            assert str(simple.simplify()) == str(simple), s
            for world in worlds:
                expected = spelt_value(s._term, world)
                assert spelt_value(simple._term, world) == expected, (s, simple)
                assert scalar.evaluate(simple._expr, world) == expr(expected).value, s


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("[]", "SAT"),
        ("[True, p + 2 == 2 + p]", "SAT"),
        ("[p == q, q == 9, p % 5 == 4]", "SAT"),
        ("[(p == 3) & (q == p + 1), min(p, q) == 3]", "SAT"),
        ("[p == q % 5, q == 9]", "SAT"),
        ("[2 * p + 3 * q == 5, 2 * p - 3 * q == -1]", "SAT"),
        ("[2 * p != 3]", "SAT"),
        ("[0]", "UNSAT"),
        ("[3 * p - 6 * q == 4]", "UNSAT"),
        ("[i + 1 >= m, m - i > 4]", "UNSAT"),
        ("[2 * p >= 1, 2 * p <= 1]", "UNSAT"),
        ("[p == q, p != q]", "UNSAT"),
        ("[p == q, p / 4 > 1, q / 4 < 1]", "UNSAT"),
        ("[p % 5 == 4, p % 5 == 3]", "UNSAT"),
        ("[~(p > 3), p > 5]", "UNSAT"),
        ("[p * q == 1, x == 1, x == 2]", "UNSAT"),
        ("[p > 3]", "UNKNOWN"),
        ("[p == q]", "UNKNOWN"),
        ("[p % 5 == 4]", "UNKNOWN"),
        ("[p % 5 == 7]", "UNKNOWN"),
        ("[p == p / 2]", "UNKNOWN"),
        ("[p >= 3, p <= 3]", "UNKNOWN"),
        ("[p < q, q < x, x < p]", "UNKNOWN"),
        ("[p == 2, q == 3, p * q == 7]", "UNKNOWN"),
        ("[p == 4, q == 0, p / q == 0]", "UNKNOWN"),
    ],
)
def test_check(source, status):
    assert S.check(eval(source, SCOPE)) is SatStatus[status]


def test_check_never_refutes_what_has_a_solution(exhaustive):
    syms = [free_symbol("p"), free_symbol("q")]
    for seed in range(3000 if exhaustive else 150):
        rng = random.Random(seed)
        world = {sym: rng.randint(-5, 5) for sym in syms}
        pool = random_scalars(rng, [S("p"), S("q")], 8)
        facts = [s == spelt_value(s._term, world) for s in rng.sample(pool, 3)]
        facts += itertools.islice((s for s in pool if spelt_value(s._term, world)), 4)
        assert S.check(facts) is not SatStatus.UNSAT, facts
