"""`PYPTO_DEBUG=1`: a jit kernel runs as its Python does.

The front end builds the same nodes as ever, and the interpreter executes each as it is made. So
every trip of a loop is traced afresh, a branch takes one side, and every value is known.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from pypto.analysis.effects import Effects
from pypto.backends.interpreter.machine import Machine
from pypto.error import FeError, user_span
from pypto.frontend.jit import tracing
from pypto.frontend.jit.flow.branches import Decided
from pypto.frontend.jit.flow.places import Local
from pypto.frontend.jit.guards.builder import Guards
from pypto.frontend.jit.guards.reads import Reads
from pypto.frontend.jit.numbers import ConcreteInt
from pypto.frontend.jit.structured import Structured
from pypto.frontend.recording import places
from pypto.frontend.recording.paths import user_frame
from pypto.frontend.recording.places import Reported
from pypto.frontend.traced import Traced
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.ir.builder import Block, Builder, Condition, N
from pypto.ir.expr import ZERO, Expr, Sym
from pypto.ir.types import Array
from pypto.language import cells, observing, options, symbolic, trace
from pypto.language.control import Loop
from pypto.language.guesses import Guesses
from pypto.language.handle import Handle
from pypto.language.interface import NamedAxes
from pypto.language.ops import operands
from pypto.language.ops.conversion import decoded
from pypto.language.ops.value import Value
from pypto.language.parameters import Parameters
from pypto.language.symbolic import SymbolicScalar, to_expr
from pypto.language.tensor import Tensor
from pypto.language.trace import Mark, Origin, Point
from pypto.language.writes import clock


def defer_kernel(call: tracing.Call) -> tuple[Traced, Guards]:
    """Traces only the parameters of a kernel. Each launch runs the body."""
    if observing.observer:  # the checker needs the whole program
        return call.trace()
    settings = options.settings()
    _rehearse(call)
    uses = frozenset(call.latest.extensions if call.latest else ())

    def run(_: ir.Function, memory: Sequence[Array], dims: Sequence[int]) -> None:
        form = Eager(call.reads(), _Executing(memory, dims, traced.screen_writes))
        form.foreseen = uses
        with options.Scope(settings), np.errstate(all="ignore"), form.entered():
            traced.accesses = form.builder.read, form.builder.written
            parameters = call.run(form)
            parameters.write_back()
            parameters.interface().check(dims)  # inlined calls have added to it
        if form.refusal:
            raise form.refusal
        form.builder.machine.raise_fault()

    outline = trace.Trace()
    leave = outline.enter()
    try:
        parameters = Parameters(outline)
        for tensor in call.parameters().values():
            parameters.add(tensor)
        if rehearsed := call.latest:  # Only a trace shows what the kernel returns.
            parameters.add_results_of(rehearsed)
        for ref in outline.builder.params:  # the body may write any of them
            rank = len(ref.shape)
            nothing = outline.builder.splat(0, ref.buffer.dtype, [1] * rank, [0] * rank)
            outline.builder.store(ref, [0] * rank, nothing)
        traced = Traced.finish(outline, call.name, parameters)
    finally:
        leave()
    traced.runner, traced.accesses = run, ((), ())
    return traced, Guards(reason="PYPTO_DEBUG runs its Python at each launch")


def _rehearse(call: tracing.Call) -> None:
    """Warns of what the compiler would refuse, since it compares paths and a launch takes one."""
    try:
        call.rehearse()
    except Exception as error:
        file, line, *_ = user_span(error) or ("", 0)
        text = f"without PYPTO_DEBUG, the compiler would refuse this kernel: {error}"
        warnings.warn_explicit(text, UserWarning, file, line)


class _Executing(Builder):
    """Runs the nodes of `live` blocks at once, and keeps a value only as long as its node."""

    def __init__(
        self, memory: Sequence[Array], dims: Sequence[int], screen: Callable[[Sequence[bool]], None]
    ) -> None:
        super().__init__()
        self.live = {self.root}
        self.revisits = False
        self.read, self.written = [False] * len(memory), [False] * len(memory)
        self._memory, self._sizes, self._screen = iter(memory), dims, screen
        self.machine = Machine(ir.Function("", (), (), [], self.callbacks, self.sites), [], [])
        self.machine.tiles, self.machine.buffers = WeakKeyDictionary(), WeakKeyDictionary()

    def parameter(self, *args: Any) -> ir.Ref:
        if len(self.params) == len(self.read):
            raise FeError(RuntimeError("a kernel that the compiler refuses cannot return tensors"))
        ref = super().parameter(*args)
        self.machine.syms |= zip(self.dims, self._sizes)
        self.machine.buffers[ref.buffer] = next(self._memory).view(ref.buffer.dtype.numpy)
        return ref

    def check(
        self,
        site: ir.Site,
        conditions: Sequence[Condition],
        index: Expr,
        size: Expr,
        *,
        only_data: bool = False,
    ) -> None:
        if not only_data or self.provenance.is_data(index):
            super().check(site, conditions, index, size)

    def emit(self, node: N) -> N:
        if self.block not in self.live:
            return super().emit(node)  # part of a loop or branch that one operation builds
        # A local that outlives its block is declared again further out, and keeps its data.
        exists = isinstance(node, ir.Declare) and node.ref.buffer in self.machine.buffers
        if not (exists and self.revisits):
            effects = Effects().of(node)
            for k, ref in enumerate(self.params):
                self.read[k] |= ref.buffer in effects.exposed
                if ref.buffer in effects.writes and not self.written[k]:
                    self._screen([is_so or j == k for j, is_so in enumerate(self.written)])
                    self.written[k] = True
            self.machine.execute(node)
        return node


class _Known(Guesses):
    def __init__(self, form: Eager) -> None:
        super().__init__()
        self._form = form

    def value(self, e: Expr) -> int:
        return self._form.value(e)


class _Forgetful(dict[object, Point]):
    def __setitem__(self, key: object, value: Point) -> None:
        pass


class Eager(Structured):
    """The jit form, without the need to look ahead."""

    builder: _Executing

    def __init__(self, reads: Reads, builder: _Executing) -> None:
        self._mark = Mark()
        super().__init__(reads)
        self.builder = builder
        self.axes = NamedAxes(self.builder.dims)
        self.start, self.guesses, self.homes = self.here(), _Known(self), _Forgetful()
        self._is_running = False  # afterwards the arguments' memory may be gone

    @contextmanager
    def entered(self) -> Iterator[None]:
        leave, token = self.enter(), symbolic.reveal.set(self.value)
        self._is_running = True
        try:
            yield
            if self.depth:
                raise self._left_early()
        finally:
            self._is_running = False
            symbolic.reveal.reset(token)
            leave()

    # Nothing is placed anywhere: what would be added at an earlier point runs now.

    def here(self) -> Point:
        return Point(self.builder.block, self._mark)

    mark = here

    @contextmanager
    def at(self, point: Point) -> Iterator[None]:
        builder = self.builder
        outer, builder.revisits = builder.revisits, True
        try:
            with builder.at(point.block if point.block in builder.live else builder.block):
                yield
        finally:
            builder.revisits = outer

    # Scalars stay symbols, since constants follow other rules, but each has one value for good.

    def visible(self, e: Expr) -> Expr:
        e = self.axes.resolved(e)
        return scalar.substitute(e, {sym: ZERO for sym in e.syms if sym not in self.builder.home})

    def defined(self, e: Expr, origin: Origin | None = None) -> Expr:
        (sym,) = e.syms
        self.builder.home[sym] = self.builder.root
        return e

    def spelling(self, e: Expr, *, versions: bool = False) -> Expr:
        return e

    def value(self, e: Expr) -> int:
        return scalar.evaluate(self.visible(e), self.builder.machine.syms)

    def _holding(self, sym: Sym, value: int) -> Expr:
        self.builder.machine.syms[sym] = value
        return self.defined(sym.expr)

    # Control

    def decide(self, condition: Expr) -> bool:
        return self.value(condition) != 0

    def branch(self, condition: Expr, names: Sequence[Local], frame: FrameType) -> Decided:
        return _Taken(self.decide(condition), self.driven(names))

    def passes(self, loop: Loop) -> Iterator[None]:
        return super().passes(loop) if self.replays else self._trips(loop, self.driven())

    def explore(self, loop: Loop, reported: Collection[Reported] = ()) -> Iterator[None]:
        """Each trip takes one path, and starts from the tensors that were there before the loop."""
        left: dict[Reported, Tensor] = {}
        for scope in places.scopes(user_frame()):
            scope.tell_apart()
        for _ in self._trips(loop, []):
            began = clock()
            yield
            for place in reported:
                if place.get() is not place.entry or place.entry._handle.is_written_since(began):
                    left[place] = place.get()
                place.put(place.entry)
        for place, tensor in left.items():
            place.put(tensor)

    def is_in_last_trip(self, loop: Loop) -> bool:
        return self.value(loop.counter.expr) == self.value(loop.count) - 1

    def _trips(self, loop: Loop, variables: Sequence[Local]) -> Iterator[None]:
        for trip in range(self.value(loop.count)):
            self._holding(loop.counter, trip)
            for variable in variables if loop.body.repeats else ():
                if isinstance(old := variable.get(), int | SymbolicScalar):
                    number = self._holding(Sym(variable.name, wild=True), self.value(to_expr(old)))
                    self.builder.provenance.flows(to_expr(old).syms, *number.syms)
                    variable.put(SymbolicScalar._of(number))
            # Blocks tell the front end which values cross into a loop, and so are rounded.
            block = Block(self.block, repeats=True) if loop.body.repeats else self.block
            self.builder.live.add(self.open(block))
            yield
            self.close(block)
        _settle(variables)

    def trip_of_pass(self, loop: Loop) -> Expr:
        trip = self.builder.machine.syms[loop.counter]
        return self._holding(scalar.counter(loop.counter.name, loop.count), trip)

    # Printing

    def contents(self, handle: Handle) -> str:
        kind = handle.type
        if not (self._is_running and kind.shape and trace.active() is self):
            return ""
        tile = cells.read(handle.cell, kind)
        if kind.dtype in operands.MINIFLOATS:
            tile = decoded(Value(tile), kind.dtype).tile
        data = self.builder.machine.tiles[tile]
        data = data.astype(np.float32) if tile.dtype.is_half else data
        text = np.array2string(data, precision=4, separator=", ", prefix=" " * 7)
        return f", valid {list(data.shape)},\n       {text}"


class _Taken(Decided):
    """An `if` on a run-time value, of which one side runs."""

    def __init__(self, outcome: bool, variables: Sequence[Local]) -> None:
        super().__init__(outcome)
        self._variables = variables

    def end(self) -> None:
        _settle(self._variables)


def _settle(variables: Sequence[Local]) -> None:
    for variable in variables:
        if type(value := variable.get()) in (int, ConcreteInt):
            variable.put(_PathInt(value))


def _as_scalar(function: Callable[[Any, Any], Any]) -> Any:
    def method(self: int, other: Any) -> Any:
        is_integer = isinstance(other, int | SymbolicScalar)
        return function(SymbolicScalar(int(self)) if is_integer else int(self), other)

    return method


class _PathInt(ConcreteInt):
    """An int that a loop or branch assigned. Compiled, it is a scalar if the paths disagree.

    Only one path is seen here, so it serves as either.
    """

    __slots__ = ()
    __lt__, __le__ = _as_scalar(operator.lt), _as_scalar(operator.le)
    __gt__, __ge__ = _as_scalar(operator.gt), _as_scalar(operator.ge)
    __eq__, __ne__ = _as_scalar(operator.eq), _as_scalar(operator.ne)
    __hash__ = int.__hash__
