"""Checks the loop IR, including what LLVM's own verifier cannot: signedness and our scopes."""

from pypto.backends.cpu.loop.builder import Routine
from pypto.backends.cpu.loop.values import Block, Branch, Repeat, Value
from pypto.ir.types import Type
from pypto.ir.verifier import require

_ARITHMETIC = ("add", "sub", "mul", "div", "rem", "neg", "intrinsic")
_BITWISE = ("and", "or", "xor", "shl", "shr")
_COMPARISONS = ("eq", "ne", "lt", "le", "unordered")


def verify(routine: Routine) -> None:
    visible = _block(routine.body, set(routine.params))
    _use(routine.result, visible)


def _kind(value: Value) -> tuple[Type, int]:
    return value.dtype, value.lanes


def _use(value: Value, visible: set[Value]) -> None:
    if value.op == "same":
        _use(value.args[0], visible)
    else:
        require(value.op in ("const", "iota") or value in visible, f"{value.op} is out of scope")


def _condition(value: Value, visible: set[Value]) -> None:
    _use(value, visible)
    require(_kind(value) == (Type.BOOL, 1), "a condition is no scalar BOOL")


def _block(block: Block, outer: set[Value]) -> set[Value]:
    """Gives the values that are available at its end."""
    visible = set(outer)
    for item in block.items:
        if isinstance(item, Repeat):
            after = _block(item.body, visible | {phi for phi, _, _ in item.carried})
            _phis(item.carried, visible, after)
            _condition(item.again, after)
            visible = after
        elif isinstance(item, Branch):
            _condition(item.condition, visible)
            _phis(item.merged, _block(item.then, visible), _block(item.otherwise, visible))
            visible.update(phi for phi, _, _ in item.merged)
        else:
            for arg in item.args:
                _use(arg, visible)
            _types(item)
            visible.add(item)
    return visible


def _phis(triples: list[tuple[Value, Value, Value]], first: set[Value], second: set[Value]) -> None:
    for phi, a, b in triples:
        _use(a, first)
        _use(b, second)
        require(_kind(phi) == _kind(a) == _kind(b), "a cell changes its type")


def _types(value: Value) -> None:
    kinds = [_kind(arg) for arg in value.args]
    if value.op in (*_ARITHMETIC, *_BITWISE, *_COMPARISONS):
        dtype = kinds[0][0]
        typed = len(set(kinds)) == 1 and not dtype.is_half
        typed = typed and not (value.op in _BITWISE and dtype.is_float)
    elif value.op == "select":
        typed = kinds[0][0] is Type.BOOL and kinds[1] == kinds[2]
    elif value.op in ("call", "atomic"):
        typed = set(kinds) <= {(Type.I64, 1)}
    elif value.op in ("load", "store"):
        typed = value.dtype is not Type.BOOL
    else:
        typed = True
    require(typed, f"{value.op} does not take {kinds}")
