"""How generated code gets at integers and buffers, across the routines of a kernel."""

from collections.abc import Callable, Hashable
from typing import Protocol

from pypto.backends.cpu import elementwise
from pypto.backends.cpu.loop import Routine, Value, select
from pypto.ir import tile as ir
from pypto.ir.expr import Atom, Call, Expr
from pypto.ir.types import Type


class Names(Protocol):
    routine: Routine

    def integer(self, e: Expr) -> Value: ...

    def address(self, buffer: ir.Buffer, offset: Expr) -> Value: ...


def _remainder(a: Value, b: Value) -> Value:
    return select(b.eq(0), 0, a - elementwise.truncating_divide(a, b) * b)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "min": Value.min,
    "max": Value.max,
    "div": elementwise.truncating_divide,
    "mod": _remainder,
    "le": lambda a, b: (a <= b).to(Type.I64),
    "eq": lambda a, b: a.eq(b).to(Type.I64),
    "select": lambda condition, a, b: select(condition.ne(0), a, b),
}


class Frame:
    """The kernel's entry, or the body of a parallel loop.

    What a body does not define it finds at `environment`: one I64 for each of `captured`.
    """

    def __init__(self, routine: Routine, context: Value, environment: Value) -> None:
        self.routine, self.context, self.environment = routine, context, environment
        self.defined: dict[object, Value] = {}
        self.captured: dict[object, int] = {}
        self._calls: dict[Atom, Value] = {}

    def lookup(self, thing: object) -> Value:
        """The value of a symbol, or the address of a buffer."""
        if thing in self.defined:
            return self.defined[thing]
        slot = self.captured.setdefault(thing, len(self.captured))
        return self.routine.load(Type.I64, 1, self.environment, 8 * slot, invariant=True)

    def integer(self, e: Expr) -> Value:
        total = self.routine.const(e.const)
        for monomial, coefficient in e.terms:
            term = self.routine.const(coefficient)
            for atom in monomial:
                term *= self._atom(atom)
            total += term
        return total

    def _atom(self, atom: Atom) -> Value:
        if not isinstance(atom, Call):
            return self.lookup(atom)
        if atom not in self._calls or not self.routine.sees(self._calls[atom]):
            self._calls[atom] = self._call(atom)
        return self._calls[atom]

    def _call(self, atom: Call) -> Value:
        """LLVM would use a slow division for a power of two, in a routine that is not hot."""
        values = list(map(self.integer, atom.args))
        if atom.op in ("div", "mod") and (d := values[1].constant or 0) > 0 and d.bit_count() == 1:
            a = values[0]
            biased = a if atom.args[0].interval[0] >= 0 else a + ((a >> 63) & (d - 1))
            return biased >> (d.bit_length() - 1) if atom.op == "div" else a - (biased & -d)
        return _FUNCTIONS[atom.op](*values)

    def address(self, buffer: ir.Buffer, offset: Expr) -> Value:
        return self.lookup(buffer) + self.integer(offset)


class Callee:
    """A routine that takes all but constants as arguments, so that equal nests are equal code."""

    def __init__(self, name: str, caller: Frame) -> None:
        self.routine, self.caller = Routine(name, caller.routine.target), caller
        self.arguments: list[Value] = []
        self.own: dict[ir.Buffer, Value] = {}  # the addresses of the routine's own scratch
        self._params: dict[Hashable, Value] = {}

    def passed(self, argument: Value) -> Value:
        """A value of the caller's."""
        if argument not in self._params:
            self._params[argument] = self.routine.param()
            self.arguments.append(argument)
        return self._params[argument]

    def integer(self, e: Expr) -> Value:
        return self.passed(self.caller.integer(e)) if e.terms else self.routine.const(e.const)

    def address(self, buffer: ir.Buffer, offset: Expr) -> Value:
        if buffer in self.own:
            return self.own[buffer] + self.integer(offset)
        return self.passed(self.caller.address(buffer, offset))
