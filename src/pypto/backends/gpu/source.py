"""Writes Triton source: lines with shared subexpressions, integers, and blocks with named axes."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from pypto.ir.expr import Atom, Call, Expr, Int, Sym, expr, wrap
from pypto.ir.types import Type

_KINDS = {"i": "int", "u": "uint", "f": "float"}
_SPECIAL = {Type.BOOL: "tl.int1", Type.BF16: "tl.bfloat16"}
UNSIGNED = {1: Type.U8, 2: Type.U16, 4: Type.U32, 8: Type.U64}


def spelt(dtype: Type) -> str:
    return _SPECIAL.get(dtype) or f"tl.{_KINDS[dtype.kind]}{8 * dtype.size}"


class Block(NamedTuple):
    """A Triton value. It has an axis for each of the nest's `axes`, and is a scalar without any."""

    name: str
    axes: tuple[int, ...] = ()

    def over(self, axes: Sequence[int]) -> str:
        """With an axis of length 1 for each of `axes` that it lacks."""
        if not self.axes or len(self.axes) == len(axes):
            return self.name
        return f"{self.name}[{', '.join(':' if k in self.axes else 'None' for k in axes)}]"


def axes_of(blocks: Iterable[Block]) -> tuple[int, ...]:
    return tuple(sorted({k for block in blocks for k in block.axes}))


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.syms: dict[Sym, str] = {}
        self._known: list[dict[Hashable, str]] = [{}]  # for each open suite
        self._count = 0

    def line(self, text: str) -> None:
        self.lines.append("    " * len(self._known) + text)

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def let(self, text: str, version: Hashable = None) -> str:
        """A name for `text`, which is computed again if what it reads has another `version`."""
        key = text, version
        name = next((known[key] for known in self._known if key in known), None)
        if name is None:
            name = self._known[-1][key] = self.fresh("t")
            self.line(f"{name} = {text}")
        return name

    @contextmanager
    def suite(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._known.append({})
        length = len(self.lines)
        yield
        if len(self.lines) == length:
            self.line("pass")
        self._known.pop()

    @contextmanager
    def loop(self, index: Sym, count: Expr | str, *, pipelined: bool = True) -> Iterator[None]:
        stop = count if isinstance(count, str) else self.integer(count)
        self.syms[index] = name = self.fresh("i")
        with self.suite(f"for {name} in tl.range({stop}{'' if pipelined else ', num_stages=1'})"):
            yield

    def apply(self, template: str, *operands: Block, version: Hashable = None) -> Block:
        """`template` on operands that are stretched to each other."""
        axes = axes_of(operands)
        return Block(self.let(template.format(*(x.over(axes) for x in operands)), version), axes)

    def constant(self, number: float, dtype: Type) -> Block:
        """Triton's literals lose the sign of zero, so unusual floats are given as bits."""
        is_ordinary = str(float(number)) == "0.0" or 1e-30 < abs(number) < 1e30
        plain = dtype.is_integer or (not dtype.is_half and is_ordinary)
        if plain or dtype is Type.BOOL:
            value = float(number) if dtype.is_float else int(number)
            return Block(self.let(f"tl.full([], {value!r}, {spelt(dtype)})"))
        bits = UNSIGNED[dtype.size]
        if dtype.is_half:
            code = dtype.half_bits(number)
        else:
            code = int(np.array(number, dtype.numpy).view(bits.numpy))
        return self.apply(f"{{}}.to({spelt(dtype)}, bitcast=True)", self.constant(code, bits))

    # Integers are all I64. Only differences within a block are narrower.

    def integer(self, value: Int) -> str:
        e = expr(value)
        if e.value is not None:
            return self.constant(e.value, Type.I64).name
        if e.atom:
            return self._atom(e.atom)
        terms = [
            " * ".join([*map(self._atom, atoms), *([self.operand(c)] if c != 1 else [])])
            for atoms, c in e.terms
        ]
        return self.let(" + ".join(terms + ([self.operand(e.const)] if e.const else [])))

    def operand(self, value: Int) -> str:
        """Like `integer`, for use beside an I64, from which a literal takes its type."""
        e = expr(value)
        is_small = e.value is not None and abs(e.value) < 2**31
        return str(wrap(e.const)) if is_small else self.integer(e)

    def test(self, condition: Expr) -> Block:
        for atom, signs in (condition.atom, (">=", "==")), ((1 - condition).atom, ("<", "!=")):
            if isinstance(atom, Call) and atom.op in ("le", "eq"):
                (a, b), sign = atom.args, signs[atom.op == "eq"]
                return Block(self.let(f"{self.integer(b)} {sign} {self.operand(a)}"))
        atom = condition.atom
        if isinstance(atom, Call) and atom.op == "min" and atom.lo >= 0:
            return self.apply("{} & {}", *map(self.test, atom.args))
        return Block(self.let(f"{self.integer(condition)} != 0"))

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Sym):
            return self.syms[atom]
        assert isinstance(atom, Call)
        # Atoms share their arguments, so each is looked up before they are visited.
        name = next((known[atom] for known in self._known if atom in known), None)
        self._known[-1][atom] = name = name or self.let(self.call(atom))
        return name

    def call(self, call: Call) -> str:
        if call.op in ("le", "eq"):
            return f"{self.test(call.expr).name}.to(tl.int64)"
        a, divisor = self.integer(call.args[-2]), call.args[-1]
        if call.op == "select":
            return f"tl.where({self.test(call.args[0]).name}, {a}, {self.integer(divisor)})"
        b = self.operand(divisor)
        if call.op in ("min", "max"):
            return f"tl.{call.op}imum({a}, {b})"
        sign = "//" if call.op == "div" else "%"
        if divisor.interval[0] > 0:
            return f"{a} {sign} {b}"
        # Dividing by 0 is undefined, and so is dividing the lowest integer by -1.
        b = self.integer(divisor)
        odd = self.let(f"({b} == 0) | ({b} == -1)")
        result = f"{a} {sign} tl.where({odd}, 1, {b})"
        return f"({result}) * tl.where({odd}, {b}, 1)" if call.op == "div" else result
