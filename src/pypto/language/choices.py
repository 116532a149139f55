"""A tensor that is one of several, as decided at run time.

    t = a if c else b           selector = 1 if c else 2
    t[0:, :] = v                if selector == 1: a[0:, :] = v
                                else:             b[0:, :] = v

Python's names refer to tensors, so `t` must be the same tensor as the one that was chosen. An
operation on a choice is therefore traced for each of its options, under a branch on the selector.

Most choices are only read, and for those a plain variable gives better code. So a choice also has
a copy, which is assigned where the paths meet. Reads use it until a write makes it out of date, or
unless it would move more data than they do. Selector and copy are made only when they are needed.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from pypto import language
from pypto.ir import scalar
from pypto.ir.builder import Block
from pypto.ir.expr import ZERO, Expr, expr
from pypto.language import cells, trace
from pypto.language.cells import Cell, Kind
from pypto.language.handle import Handle, Retypings, common_kind, conflict, joined
from pypto.language.memory import Slot, merged
from pypto.language.symbolic import SymbolicScalar
from pypto.language.symbolic_terms import fold
from pypto.language.trace import Point
from pypto.language.writes import clock

if TYPE_CHECKING:
    from pypto.language.tensor import Tensor

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# Copying a tensor of up to this many elements costs about as much as the branch that avoids it.
SMALL = 1024


class Source(NamedTuple):
    """A tensor at some point of the trace. It may move on, so its handle of that time is kept."""

    point: Point
    tensor: Tensor
    handle: Handle
    time: int

    @staticmethod
    def of(point: Point, tensor: Tensor) -> Source:
        return Source(point, tensor, tensor._handle.twin(), clock())

    @staticmethod
    def blank(point: Point, kind: Kind) -> Source:
        """A new tensor that is declared at `point`."""
        return Source.of(point, holding(kind, Cell(trace.current(), kind, point)))


class Choice(Cell):
    """Is whichever tensor was at the point among `sources` that was passed last before `home`."""

    is_result = True

    def __init__(self, kind: Kind, home: Point, sources: Sequence[Source]) -> None:
        super().__init__(trace.current(), kind, home)
        self.sources = list(sources)
        self.copy: Cell | None = None  # None once it is out of date
        self.is_retyped = False  # whether a move through the choice has changed its options' type
        self.is_shared = any(_is_shared(source.tensor) for source in sources)
        self.is_selected = False
        homes = (_oldest_home(source.tensor) for source in sources)
        self.oldest_home = functools.reduce(lambda a, b: a if a.encloses(b) else b, homes)
        self._selector = expr(0)
        self._dependents: list[Choice] = []
        self._reading_loops: set[Block] = set()

    # The copy

    def watch(self, tensor: Tensor) -> None:
        """Drops the copy when `tensor` is written in place."""
        if isinstance(cell := tensor._handle.cell, Choice):
            cell._dependents.append(self)
        else:
            tensor._handle.writes[-1].watch(self.drop_copy)

    def drop_copy(self) -> None:
        pending = [self]
        while pending:
            choice = pending.pop()
            # A loop that has read the copy would read it again in its next iteration.
            self.trace.misjudged |= choice._reading_loops
            pending += choice._dependents
            choice.copy, choice._dependents = None, []

    @property
    def is_costly(self) -> bool:
        """Whether a loop would copy a large tensor that it has not made, and does not yet."""
        if not is_large(self.kind) or (self.copy and self.copy.slots):
            return False
        loop = self.home.block.innermost_loop
        return loop is not None and not loop.encloses(self.oldest_home)

    @property
    def variable(self) -> Cell | None:
        return self.copy

    def slot(self, kind: Kind) -> Slot:
        raise AssertionError("only the options of a choice have memory")

    def readable(self, kind: Kind) -> Cell:
        now = self.trace
        # A whole read in the block of the choice moves as much data as the copy does.
        if self.copy and (now.revisited or now.block is self.home.block or not self.is_costly):
            if loop := now.loop_inside(self.home.block):
                self._reading_loops.add(loop)
                repair = functools.partial(self._refresh, self.copy, kind, now.here())
                now.repairs.setdefault(loop, []).append(repair)
            return self.copy
        if len(options := self.options()) == 1:
            return self.adapted(options[0], kind)._handle.cell
        self._gather(gathered := Cell(now, kind, now.revisited or now.here()), kind)
        return gathered

    def _gather(self, cell: Cell, kind: Kind) -> None:
        slot = cell.slot(kind)
        self.dispatch(lambda option: slot.assign(self.adapted(option, kind)._handle.read()))

    def _refresh(self, copy: Cell, kind: Kind, point: Point) -> None:
        """Brings the copy up to date before a read in a loop, if the loop has since outdated it."""
        if self.copy is None:
            with self.trace.at(point):
                self._gather(copy, kind)

    # The options

    def selector(self) -> Expr:
        """The number of the option that was chosen."""
        # Thousands of choices may lead up to this one: too many to recurse.
        fold(self, Choice._unselected, lambda choice, _: choice._select())
        return self._selector

    def _unselected(self) -> list[Choice]:
        earlier = (source.handle.cell for source in (() if self.is_selected else self.sources))
        return [cell for cell in earlier if type(cell) is Choice and not cell.is_selected]

    def _select(self) -> None:
        if not self.is_selected:
            # Options are read directly, so an earlier choice would not learn that it is read.
            for source in self.sources:
                if isinstance(cell := source.handle.cell, Choice):
                    with self.trace.at(source.point):
                        cell.note_read()
            numbers = [(source.point, selector(source.tensor)) for source in self.sources]
            if not self.is_selected:  # unless a loop's back edge has come round to it
                self._selector = merged(self.trace, "choice", numbers, self.home)
                self.is_selected = True

    def options(self) -> list[Tensor]:
        """The plain tensors that this may be, in the order of their numbers."""
        found = leaves([source.tensor for source in self.sources], lambda x: type(x) is Choice)
        return distinct([option for tensor in found for option in options(tensor)])

    def assume_private(self) -> bool:
        """Whether `is_private` holds of it. A loop may answer first, and check afterwards."""
        found = leaves([source.tensor for source in self.sources], lambda x: type(x) is Choice)
        return all(map(is_private, found))

    def adapted(self, option: Tensor, kind: Kind) -> Tensor:
        """`option` with the type that the choice has."""
        own = option._handle.type
        if own.conflict and self.is_retyped:
            return holding(kind, option._handle.owner)
        if own.conflict or own.resembles(kind):
            return option
        if own.reshapes_to(kind):
            return language.tensor.Tensor._holding(option._target().alias(kind.shape))
        raise cells.PathDependent(conflict("(a tensor that was chosen)", [own, kind]).conflict)

    def dispatch(self, action: Callable[[Tensor], T]) -> list[tuple[Point, T]]:
        """Traces `action` for each option. Gives each result, with the end of its branch."""
        chosen, found = self.selector(), self.options()
        for handle in (option._handle for option in found):
            if not (block := handle.cell.home.block).encloses(self.home.block):
                while block.parent and not block.parent.encloses(self.home.block):
                    block = block.parent
                loop = self.home.block.innermost_loop
                declare(handle, loop if loop and loop.encloses(block) and self.is_costly else block)
        return list(_branches(self.trace.visible(chosen), found, action))


def declare(option: Handle, block: Block) -> None:
    """Declares before `block` a tensor that only some paths through it make.

    The passes do not know that it is read only on those paths. Without this it would look carried
    round every outer loop, and so keep those from getting threads.
    """
    cell, now = option.cell, option.cell.trace
    if cell.kind.is_static and cell.kind.shape and not option.storage:
        slot = cell.slot(cell.kind)
        if (cell, block) not in now.declared:
            now.declared.add((cell, block))
            with now.at(now.opened[block]):
                slot.assign(None)


def _branches(
    chosen: Expr, found: Sequence[Tensor], action: Callable[[Tensor], T]
) -> Iterator[tuple[Point, T]]:
    """A binary search for the chosen option, so that many options do not nest deeply."""
    now, half = trace.current(), len(found) // 2
    if not half:
        result = action(found[0])
        yield now.mark(), result
        return
    blocks, retypings = (Block(now.block), Block(now.block)), Retypings(now)
    for block, part in zip(blocks, (found[:half], found[half:])):
        with now.inside(block):
            results = list(_branches(chosen, part, action))
            retypings.end_side(now.mark())
        yield from results
    now.builder.branch(scalar.less(chosen, number(found[half])), *blocks)
    retypings.join()


def choose(name: str, sources: Sequence[Source], home: Point, *, reshape: bool = False) -> Tensor:
    """The tensor at whichever of the points was passed last before `home`.

    It has the type of the last source. With `reshape`, the others may have another shape. If the
    types do not agree, it is an error to read it.
    """
    now, handles = trace.current(), [source.handle for source in sources]
    written = [source for source in sources if not source.handle.cell.is_blank] or sources[-1:]
    last, kind = written[-1], common_kind(name, handles, reshape=reshape)
    is_one_memory = all(x.handle.storage is last.handle.storage is not None for x in written)
    if is_one_memory and len(written) == len(sources) and (reshape or not kind.conflict):
        return last.tensor
    if kind.conflict:
        return holding(kind, Cell(now, kind, home), name)
    if not kind.is_static:
        if len(written) == 1:
            return last.tensor
        axes = zip(*([(x.point, size) for size in x.handle.type.shape] for x in written))
        shape = tuple(_merged_size(name, sizes, home) for sizes in axes)
        kind = dataclasses.replace(kind, shape=shape)
        return holding(kind, Choice(kind, home, written), name)
    # A placeholder of another type stands for an unwritten tensor of this one.
    sources = [
        Source.blank(x.point, kind)
        if x.handle.cell.is_blank and not x.handle.type.matches(kind)
        else x
        for x in sources
    ]
    copy = joined(kind, [(source.point, source.handle) for source in sources], home).cell
    return copied(name, kind, sources, home, copy)


def copied(name: str, kind: Kind, sources: Sequence[Source], home: Point, copy: Cell) -> Tensor:
    """A choice among `sources`, whose value is in `copy` for as long as none of them is written."""
    choice = Choice(kind, home, sources)
    if all(is_unchanged(source.tensor, source.time) for source in sources):
        choice.copy = copy
        for source in sources:
            choice.watch(source.tensor)
    return holding(kind, choice, name)


def _merged_size(name: str, sizes: Sequence[tuple[Point, Expr]], home: Point) -> Expr:
    if len({trace.current().axes.canonical(size) for _, size in sizes}) == 1:
        return sizes[0][1]
    return merged(trace.current(), f"the size of {name}", sizes, home)


def each(tensor: Tensor, action: Callable[[Tensor], T]) -> T:
    """`action(tensor)`, traced for each option if the tensor is a choice."""
    handle = tensor._handle
    if not isinstance(choice := handle.cell, Choice):
        return action(tensor)
    now, kind = choice.trace, handle.kind

    def act(option: Tensor) -> tuple[Any, Kind]:
        result: Any = action(option := choice.adapted(option, kind))
        if isinstance(result, language.tensor.Tensor):
            result = tensor if result is option else Source.of(now.here(), result)
        return result, option._handle.type

    outcomes = choice.dispatch(act)
    kinds = [left for _, (_, left) in outcomes]
    if not all(left.resembles(kind) for left in kinds):
        choice.is_retyped = True
        agree = all(left.matches(kinds[0]) for left in kinds)
        handle.retype(kinds[0] if agree else conflict("(the target of a move)", kinds), [now.block])
    results = [(end, result) for end, (result, _) in outcomes]
    return cast(T, _merged_results(results, now.here()))


def _merged_results(results: Sequence[tuple[Point, Any]], home: Point) -> Any:
    first = results[0][1]
    if isinstance(first, Source):
        sources = [source._replace(point=end) for end, source in results]
        return choose("(a result)", sources, home) if len(sources) > 1 else first.tensor
    if isinstance(first, SymbolicScalar) and len(results) > 1:
        values = [(end, result._expr) for end, result in results]
        return SymbolicScalar._of(merged(trace.current(), "element", values, home))
    return first


def per_option(
    parameter: str, *, only_reads: bool = False, copies_if_private: bool = False
) -> Callable[[F], F]:
    """Decorates an operation that addresses the memory of a parameter, which may be a choice.

    One that `only_reads` some part of it takes the choice's copy, if that is there and cheap. So
    does one that `copies_if_private`, unless it may have to write the caller's memory.
    """

    def takes_copy(tensor: Tensor, choice: Choice) -> bool:
        is_cheap = choice.copy is not None and not (choice.is_shared or choice.is_costly)
        return is_cheap and (only_reads or (copies_if_private and is_private(tensor)))

    def decorate(operation: F) -> F:
        position = list(inspect.signature(operation).parameters).index(parameter)

        @functools.wraps(operation)
        def dispatched(*args: Any, **kwargs: Any) -> Any:
            tensor = args[position] if position < len(args) else kwargs.get(parameter)
            choice = tensor._handle.cell if isinstance(tensor, language.tensor.Tensor) else None
            if not isinstance(choice, Choice) or takes_copy(cast("Tensor", tensor), choice):
                return operation(*args, **kwargs)
            if only_reads:
                choice.note_read()

            def on(option: Tensor) -> Any:
                if position < len(args):
                    return operation(*args[:position], option, *args[position + 1 :], **kwargs)
                return operation(*args, **(kwargs | {parameter: option}))

            return each(cast("Tensor", tensor), on)

        return cast(F, dispatched)

    return decorate


# Any tensor, seen as a choice


def number(tensor: Tensor) -> int:
    """What a selector holds for a plain tensor. All names of one memory have the same number."""
    numbers, storage = trace.current().numbers, tensor._handle.storage
    found = numbers.setdefault(tensor.id, (storage and storage.number) or len(numbers) + 1)
    if storage:
        storage.number = storage.number or found
    return found


def selector(tensor: Tensor) -> Expr:
    cell = tensor._handle.cell
    return cell.selector() if isinstance(cell, Choice) else expr(number(tensor))


def options(tensor: Tensor) -> list[Tensor]:
    cell = tensor._handle.cell
    return cell.options() if isinstance(cell, Choice) else [tensor]


def distinct(tensors: Sequence[Tensor]) -> list[Tensor]:
    """One of the tensors for each of their numbers, in order."""
    numbered = {number(tensor): tensor for tensor in reversed(tensors)}
    return [numbered[key] for key in sorted(numbered)]


def leaves(tensors: Sequence[Tensor], enters: Callable[[Choice], bool]) -> list[Tensor]:
    """The tensors, with its sources in place of each choice that the search `enters`."""
    pending, seen, found = list(tensors), set[int](), []
    while pending:
        if (tensor := pending.pop()).id not in seen:
            seen.add(tensor.id)
            if isinstance(cell := tensor._handle.cell, Choice) and enters(cell):
                pending += (source.tensor for source in cell.sources)
            else:
                found.append(tensor)
    return found


def identical(a: Tensor, b: Tensor) -> bool | SymbolicScalar:
    """Python's `a is b`, which may be known only at run time."""
    if a is b or not any(isinstance(x._handle.cell, Choice) for x in (a, b)):
        return a is b
    if {number(x) for x in options(a)}.isdisjoint(map(number, options(b))):
        return False
    return SymbolicScalar._of(scalar.equal(selector(a), selector(b)))


def is_unchanged(tensor: Tensor, since: int) -> bool:
    """Whether a copy that was made of the tensor at that time would still be right."""
    if isinstance(cell := tensor._handle.cell, Choice):
        return cell.copy is not None
    return all(writes.latest < since for writes in tensor._handle.writes)


def is_private(tensor: Tensor) -> bool:
    """Whether it is, on every path, neither shared memory nor a view of a whole parameter."""
    if isinstance(cell := tensor._handle.cell, Choice):
        return cell.assume_private()
    return not tensor._handle.storage and tensor._viewed_parameter()[1] is ZERO


def is_large(kind: Kind) -> bool:
    return not kind.is_static or kind.count.const > SMALL


def holding(kind: Kind, cell: Cell, name: str = "") -> Tensor:
    return language.tensor.Tensor._holding(Handle(kind, cell), name)


def _is_shared(tensor: Tensor) -> bool:
    cell = tensor._handle.cell
    return cell.is_shared if isinstance(cell, Choice) else tensor._handle.storage is not None


def _oldest_home(tensor: Tensor) -> Block:
    cell, storage = tensor._handle.cell, tensor._handle.storage
    if isinstance(cell, Choice):
        return cell.oldest_home
    return (storage.home or cell.trace.start).block if storage else cell.home.block
