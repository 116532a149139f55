"""The hooks for control flow. On compile-time values each does just what Python would."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, MappingView
from types import CellType
from typing import Any

from pypto.error import FeError
from pypto.frontend.jit.flow import places
from pypto.frontend.jit.flow.branches import Branch, Decided
from pypto.frontend.jit.flow.phis import Conflict, Phi, is_integer
from pypto.frontend.jit.flow.places import Element, Local
from pypto.frontend.jit.hooks.callees import special
from pypto.frontend.jit.structured import Driver, Structured, active
from pypto.ir import scalar
from pypto.language import assertions, floats
from pypto.language.control import Condition, Iterations
from pypto.language.symbolic import SymbolicScalar, SymInt, to_expr
from pypto.language.tensor import Tensor
from pypto.language.unknown import Unknown

Thunk = Callable[[], Any]

CONTAINERS = (tuple, dict, set, frozenset, *places.SEQUENCES)


def is_run_time(value: object) -> bool:
    return isinstance(value, SymbolicScalar) and value._literal() is None


def _locals(mention: Thunk | None) -> list[Local]:
    """The variables that a lambda mentions."""
    cells = mention.__closure__ if mention else None
    return list(map(Local, cells, mention.__code__.co_freevars)) if mention and cells else []


# Conditions


def truth(value: Any) -> Any:
    """`bool(value)`, or the value itself if it is a run-time scalar."""
    if is_run_time(value):
        return value
    if (numbers := floats.watcher.get()).is_open(value):
        return numbers.compute(bool, value)
    if isinstance(value, Unknown) and active():
        value.on_use()
    if isinstance(value, int | Tensor | SymbolicScalar | None) or not (form := active()):
        return bool(value)
    if method := special(value, "__bool__") or special(value, "__len__"):
        return truth(method())
    if isinstance(value, CONTAINERS):
        form.reads.length(value)
        form.state.read_keys(value)
    else:
        form.reads.contents(value)
        if hasattr(type(value), "__bool__") or hasattr(type(value), "__len__"):
            form.state.escape([value])
    return bool(value)


def branch(test: Any, mention: Thunk | None = None) -> Decided:
    form, test = active(), truth(test)
    if form is None or not isinstance(test, SymbolicScalar):
        return Decided(bool(test))
    if form.replays and form.is_on_path:
        return Decided(form.decide(test._expr))
    return form.branch(test._expr, _locals(mention), sys._getframe(1))


def choose(test: Any, first: Thunk, second: Thunk) -> Any:
    """`first() if test else second()`."""
    form, test = active(), truth(test)
    if form is None or not isinstance(test, SymbolicScalar):
        return first() if test else second()
    if isinstance(test, Condition) and form.replays and form.is_on_path:
        return first() if form.decide(test._expr) else second()
    result, values = Local(CellType(None), "(a conditional expression)"), []
    fork = form.branch(test._expr, [result], sys._getframe(1))
    for enters, side in (fork.then, first), (fork.otherwise, second):
        if enters():
            values.append(side())
            result.put(values[-1])
    # Integers that the sides have not computed need no branch, and the prover sees through this.
    if isinstance(fork, Branch) and fork.is_empty and all(map(is_integer, values)):
        fork.end(without=result)
        return _select(test, *values)
    fork.end()
    return read(result.get())


def _select(test: SymbolicScalar, a: SymInt, b: SymInt) -> SymbolicScalar:
    is_boolean = all(0 <= x.interval[0] <= x.interval[1] <= 1 for x in map(to_expr, (test, a, b)))
    if is_boolean and b is test:
        return test & a
    return test | b if is_boolean and a is test else SymbolicScalar.tenary(test, a, b)


def both(left: Any, right: Thunk) -> Any:
    return choose(left, right, lambda: left)


def either(left: Any, right: Thunk) -> Any:
    return choose(left, lambda: left, right)


def negate(value: Any) -> Any:
    test = truth(value)
    return ~test if isinstance(test, SymbolicScalar) else not test


def boolean(value: Any) -> Any:
    """`bool(value)`, which is 0 or 1 at run time."""
    test = truth(value)
    if isinstance(test, SymbolicScalar) and scalar.truth(test._expr) is not test._expr:
        return test != 0
    return test


def asserted(test: Any, source: str, message: Thunk | None = None) -> bool:
    """Whether an `assert` lets the trace go on. `source` is the text of its message or its test."""
    form, test = active(), truth(test)
    if form is None or not isinstance(test, SymbolicScalar):
        return bool(test)
    assertions.require(form, test, message or (lambda: source), source)
    return True


def chain(left: Any, *links: tuple[Callable[[Any, Any], Any], Thunk]) -> Any:
    """`a < b < c`, as a comparison and a right operand for each link."""
    (compare, operand), *rest = links
    right = operand()
    result = compare(left, right)
    return both(result, lambda: chain(right, *rest)) if rest else result


def read(value: Any) -> Any:
    """The value of a variable, which may hold a phi."""
    if not isinstance(value, Phi | Conflict):
        return value
    if isinstance(value, Conflict):
        value.refuse()
    form = active()
    return value.tested() if form and form.tests_for_none else value.read()


# Loops


def iterate(iterable: Any, mention: Thunk | None = None, depth: int = 0) -> Iterable[Any]:
    """The items for a `for` statement. A comprehension has no `mention`.

    `mention` is a lambda that names the variables which the statement assigns. The target unpacks
    each item `depth` levels deep.
    """
    form = active()
    if form is None or type(iterable) in (range, str):
        return iterable  # type: ignore[no-any-return]
    if method := special(iterable, "__iter__"):
        iterable = method()
    elif isinstance(iterable, places.SEQUENCES):
        form.reads.contents(iterable)
        return _elements(form, iterable, depth)
    is_loop = isinstance(iterable, Iterations)
    driver = functools.partial(Driver, is_loop, mention is not None, _locals(mention))
    return _items(form, iter(contents(iterable)), driver, depth)


def _elements(form: Structured, sequence: Any, depth: int) -> Iterator[Any]:
    """The body may assign to the sequence, so each element is read only when its turn comes."""
    index = 0
    while True:
        form.state.read_whole(sequence)
        if index >= len(sequence):
            return
        form.state.expose(sequence, index)
        yield contents(read(form.state.get(Element(sequence, index))), depth)
        index += 1


def _items(
    form: Structured, iterator: Iterator[Any], driver: Callable[..., Driver], depth: int
) -> Iterator[Any]:
    """Tells any run-time loop or branch that begins in the iterator what the body assigns."""
    advance = special(iterator, "__next__") or iterator.__next__
    while True:
        form.drivers.append(driver(iterator, sys._getframe(1)))
        try:
            item = advance()
        except StopIteration:
            return
        finally:
            form.drivers.pop()
        yield contents(read(item), depth) if depth or isinstance(item, Phi) else item


def contents(value: Any, depth: int = 1) -> Any:
    """Gives `value`, which Python is about to unpack `depth` levels deep."""
    if not depth or isinstance(value, Iterations | range | str) or not (form := active()):
        return value
    if isinstance(value, CONTAINERS):
        form.reads.contents(value)
        form.state.escape([value], deep=False)
        for item in value if depth > 1 else ():
            contents(item, depth - 1)
        return value
    form.reads.contents(value)
    if places.is_iterator(value) and not special(value, "__next__"):
        form.state.consume(value)
    else:
        is_shallow = isinstance(value, Iterator | MappingView) or type(value) in places.WRAPPERS
        form.state.escape([value], deep=not is_shallow)
    return value


def yielded(value: Any) -> Any:
    """A generator may yield inside a run-time loop or branch only to a `for` statement."""
    form, frame = active(), sys._getframe(1)
    if form and any(frame in region.frames for region in form.state.regions):
        consumer = form.drivers[-1] if form.drivers else None
        if not (consumer and consumer.is_statement and consumer.generator_frame is frame):
            text = "a generator that yields under run-time control flow must be run by a `for`"
            raise FeError(SyntaxError(f"{text} statement, directly or through enumerate"))
    return value


def sent_on(value: object) -> None:
    """Takes what is sent to a `yield from` statement, which has become a `for` statement."""
    if value is not None:
        text = "in a kernel, a `yield from` statement cannot pass on what is sent to it"
        raise FeError(SyntaxError(f"{text}\nhelp: write `_ = yield from ...`"))


def recovers(entry_depth: int) -> bool:
    """Whether a `for` statement whose body has raised is to go on, and trace it again."""
    form, frame = active(), sys._getframe(1)
    return form is not None and any(loop.recovers(frame, entry_depth) for loop in form.loops)


def depth() -> int:
    """The number of run-time loops and branches that are open."""
    form = active()
    return form.depth if form else 0


def jump(keyword: str, target_depth: int) -> None:
    """Refuses a `break`, `continue` or `return` that would leave a run-time loop or branch."""
    form, frame = active(), sys._getframe(1)
    if form and keyword == "return" and frame.f_code is form.kernel:
        form.return_line = frame.f_lineno
    if form and keyword == "continue" and depth() != target_depth:
        form.has_paths = True
        if form.replays:  # It only ends the path.
            return
    if depth() != target_depth:
        text = f"`{keyword}` is not supported in a pypto.loop, nor under a run-time condition"
        raise FeError(SyntaxError(text))
