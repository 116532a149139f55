"""What rewritten code calls. On compile-time values each does just what Python would."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from types import CellType
from typing import Any

from pypto.error import FeError
from pypto.frontend.names import Conflict, Deferred, is_integer
from pypto.frontend.numbers import ConcreteInt
from pypto.frontend.structured import Branch, Structured
from pypto.frontend.targets import Targets, mentioned
from pypto.language import trace
from pypto.language.symbolic import SymbolicScalar

Thunk = Callable[[], Any]

_CONTAINERS = (range, list, tuple, dict, set, str)


def _form() -> Structured | None:
    now = trace.active()
    return now if isinstance(now, Structured) else None


def _is_run_time(value: object) -> bool:
    return isinstance(value, SymbolicScalar) and value._literal() is None


# Names


def read(value: Any) -> Any:
    return value.read() if isinstance(value, Deferred) else value


def identify(value: Any) -> Any:
    """Reads an operand of `is`, for which a None on some path matters."""
    result = read(value)
    if result is not None and isinstance(value, Deferred) and value.may_be_none:
        raise FeError(TypeError(Conflict.of(value.name, None, result).text))
    return result


def assigned(value: Any) -> Any:
    if type(value) is SymbolicScalar and (known := value._term.value) is not None:
        return ConcreteInt(known)
    return value


def share(mention: Thunk) -> None:
    if form := _form():
        form.shared |= mentioned(mention)


def call(function: Any) -> Any:
    form = _form()
    return form.callees.adapt(function) if form else function


# Statements


class _Decided:
    def __init__(self, outcome: bool) -> None:
        self._outcome = outcome

    def then(self) -> bool:
        return self._outcome

    def otherwise(self) -> bool:
        return not self._outcome

    def end(self) -> None:
        pass


def branch(test: Any, *targets: Any) -> Branch | _Decided:
    if not _is_run_time(test):
        return _Decided(bool(test))
    form = _form()
    if form is None or (form.replays and form.is_on_path):
        return _Decided(form.decide(test._expr) if form else bool(test))
    return form.branch(test._expr, Targets(*targets))


def iterate(iterable: Iterable[Any], *targets: Any) -> Iterable[Any]:
    form = _form()
    if form is None or isinstance(iterable, _CONTAINERS):
        return iterable
    return _items(form, iter(iterable), Targets(*targets))


def _items(form: Structured, iterator: Iterator[Any], targets: Targets) -> Iterator[Any]:
    """Tells any run-time loop that begins, however deeply wrapped, what the body assigns."""
    while True:
        form.iterating.append(targets)
        try:
            item = next(iterator)
        except StopIteration:
            return
        finally:
            form.iterating.pop()
        yield item


def depth() -> int:
    form = _form()
    return form.depth if form else 0


def jump(keyword: str, target_depth: int) -> None:
    form = _form()
    if form and keyword == "return" and sys._getframe(1).f_code is form.kernel:
        text = "Return statements are not allowed in a kernel: it writes its tensor parameters"
        raise FeError(SyntaxError(text))
    if depth() != target_depth:
        text = f"`{keyword}` is not supported in a pypto.loop, nor under a run-time condition"
        raise FeError(SyntaxError(text))


# Expressions


def choose(test: Any, first: Thunk, second: Thunk) -> Any:
    form = _form()
    if form is None or not _is_run_time(test):
        return first() if test else second()
    cell = CellType(None)
    fork = form.branch(test._expr, {id(cell): ("(a conditional expression)", cell)})
    a: Any = None
    b: Any = None
    if fork.then():
        a = cell.cell_contents = first()
    if fork.otherwise():
        b = cell.cell_contents = second()
    fork.end()
    if is_integer(a) and is_integer(b):
        return SymbolicScalar.tenary(test, a, b)
    return identify(cell.cell_contents)


def _logical(value: Any) -> Any:
    return value if isinstance(value, SymbolicScalar) else bool(value)


def both(left: Any, right: Thunk) -> Any:
    if _is_run_time(left):
        return left & _logical(right())
    return right() if left else left


def either(left: Any, right: Thunk) -> Any:
    if _is_run_time(left):
        return left | _logical(right())
    return left if left else right()


def negate(value: Any) -> Any:
    return ~value if _is_run_time(value) else not value


def chain(left: Any, *links: tuple[Callable[[Any, Any], Any], Thunk]) -> Any:
    """`a < b < c`, as a comparison and a right operand for each link."""
    (compare, operand), *rest = links
    right = operand()
    result = compare(left, right)
    return both(result, lambda: chain(right, *rest)) if rest else result
