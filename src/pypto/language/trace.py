"""The state of the kernel that is being traced.

Python shows us a program once, front to back, and what a value needs often turns up only later:
a tile must become a variable because a loop changes it, say. So a trace can go back to any
`Point` that it has passed, and add nodes there. They are spliced in when it finishes.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from pypto.error import FeError, user_span
from pypto.ir import rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.builder import Block, Builder, user_position
from pypto.ir.expr import ZERO, Expr, Int, Sym
from pypto.ir.types import Type
from pypto.language import dynamic, options, symbolic
from pypto.language.extensions import Extension
from pypto.language.floats import RunTimeFloat, as_float
from pypto.language.guesses import Guesses
from pypto.language.interface import NamedAxes
from pypto.language.naming import labelled
from pypto.language.symbolic import SymInt
from pypto.language.writes import Writes

if TYPE_CHECKING:
    from pypto.language.nibbles import Box

MAX_OPERATIONS = 300_000  # nodes of the tile IR; most operations of the language are one to five
MAX_NESTING = 100  # run-time loops and branches inside one another

N = TypeVar("N", bound=ir.Node)


@dataclass(eq=False, slots=True)
class Mark(ir.Node):
    """Does nothing but give a `Point` something to follow."""


class Point(NamedTuple):
    block: Block
    after: ir.Node


class Origin(NamedTuple):
    """What a symbol was read from, and how often that had been written."""

    place: Hashable
    version: int


class Use(NamedTuple):
    """A line that needs an extension. `name` is that of the operation or the parameter."""

    extension: Extension
    name: str
    position: ir.Position | None


class _Construct(NamedTuple):
    block: Block
    outer: Block
    scope: options.Scope
    position: ir.Position | None


class _Builder(Builder):
    count = 0

    def emit(self, node: N) -> N:
        self.count += 1
        if self.count > MAX_OPERATIONS:
            text = f"this kernel is past the limit of {MAX_OPERATIONS:,} traced operations"
            advice = "Python's loops are unrolled; repeat the work with pypto.loop"
            raise FeError(ValueError(f"{text}\nhelp: {advice}"))
        if isinstance(node, ir.Tile):
            dynamic.check(node)
        node.position = node.position or labelled(user_position())
        return super().emit(node)

    def splat(
        self, value: Any, dtype: Type, shape: Sequence[int], valid: Sequence[Int] | None = None
    ) -> ir.Tile:
        if type(value) is RunTimeFloat and dtype.is_float:
            value = as_float(value)
            if type(value) is RunTimeFloat:
                return self.passed(value.number, dtype, shape, valid)
        return super().splat(value, dtype, shape, valid)


class Trace:
    """One run of a kernel's Python code. Each front end is a subclass."""

    takes_whole_tensors = False  # whether operations take operands with dynamic axes

    def __init__(self) -> None:
        self.builder: Builder = _Builder()
        self.start = self.here()
        self.guesses = Guesses()
        self.axes = NamedAxes(self.builder.dims)
        self.bound: dict[Sym, Expr] = {}  # the promised symbols that have been used
        self.promised: dict[Sym, Callable[[], Expr]] = {}  # symbols that are bound when first used
        self.opened: dict[Block, Point] = {}  # the point just before each block
        self.homes: dict[object, Point] = {}  # where each symbol, local and variable was made
        self.paths: set[Block] = set()  # blocks that each hold one tracing of a loop's body
        self.forks: set[Block] = set()  # those of finished loops that were traced more than once
        self.last_trips: dict[Block, Block] = {}  # blocks that run only as that body's loop ends
        self.retyped: list[Any] = []  # the journal that `handle.Retypings` reads
        self.shared_writes = Writes()  # to parameters, and to locals that have an alias
        self.packed: set[ir.Buffer] = set()  # buffers with two 4-bit codes in each byte
        # The tiles that were read from those, each with the bytes that it is made of.
        self.unpacked: weakref.WeakKeyDictionary[ir.Tile, Box] = weakref.WeakKeyDictionary()
        self.numbers: dict[int, int] = {}  # that selectors hold, by the id of the tensor
        self.declared: set[tuple[object, Block]] = set()  # cells, with the block that they precede
        self.misjudged: set[Block] = set()  # loops that have read a copy, and then outdated it
        # These mend a misjudged loop, for a front end that cannot trace its body again.
        self.repairs: dict[Block, list[Callable[[], None]]] = {}
        self.phi_inputs: dict[Sym, list[Expr]] = {}  # what each of Python's integers may be
        self.unclosed: list[Any] | None = None  # see `carrying.connecting`
        self.late: dict[ir.Node, list[ir.Node]] = {}
        self.revisited: Point | None = None
        self.refusal: FeError | None = None  # why the kernel can be recorded, but not run
        self.conflict: FeError | None = None  # It stands even if the kernel catches it.
        self.final_checks: list[Callable[[], None]] = []  # They need to know the whole kernel.
        self.extensions: list[Use] = []
        # Those of all of the kernel, for a trace that runs its nodes at once and cannot go back.
        self.foreseen: Set[Use] | None = None
        self.dialect = ""  # the release that the kernel is for and why, unless that is head
        self._constructs: list[_Construct] = []
        self._escaped: dict[Sym, ir.Var] = {}
        self._origins: dict[Sym, Origin] = {}
        self._alike: dict[Hashable, Expr] = {}

    def adopt(self, handle: Any) -> bool:
        """Meets a tensor from outside. Says whether it is an error to read its value."""
        return False

    def refuse(self, error: FeError) -> None:
        """Rejects what Ascend can trace but has no meaning. In a recording, this returns."""
        raise error

    def refuse_launch(self, error: FeError) -> None:
        """Lets the trace go on, but has its launch raise the first such error, at this line."""
        if self.refusal is None:
            self.refusal = error.at(span) if (span := user_span(error)) else error

    def uses(self, extension: Extension, name: str = "") -> None:
        self.extensions.append(Use(extension, name, user_position()))

    def use_dynamic_axis(self, refusal: str, name: str = "") -> None:
        """Takes a dynamic size where PyPTO needs a constant, and gives the `refusal`."""
        if not self.takes_whole_tensors:
            advice = "take views of a constant shape, or use a kernel of the jit form"
            raise RuntimeError(f"{refusal}\nhelp: {advice}")
        self.uses(Extension.DYNAMIC_OPERAND, name)

    @property
    def has_whole_tensors(self) -> bool:
        """Whether it has computed along a dynamic axis so far, and so is no program of PyPTO's."""
        return any(use.extension is Extension.DYNAMIC_OPERAND for use in self.extensions)

    def constant_length(self, length: Expr) -> int | None:
        """That of a slice, or None for a dynamic axis, which stays one where values are known."""
        uses = self.foreseen if length.terms else None
        if uses and Use(Extension.DYNAMIC_OPERAND, "", user_position()) in uses:
            return None
        return self.guesses.value(length)

    # Points

    @property
    def block(self) -> Block:
        return self.revisited.block if self.revisited else self.builder.block

    def here(self) -> Point:
        nodes = self.builder.block.nodes
        if not nodes:
            nodes.append(Mark())
        return Point(self.builder.block, nodes[-1])

    def mark(self) -> Point:
        """A point that comes after all that may yet be added at the points so far."""
        self.builder.block.nodes.append(Mark())
        return self.here()

    @contextmanager
    def at(self, point: Point) -> Iterator[None]:
        """Emits at `point`, after whatever has been added there already."""
        outer, self.revisited = self.revisited, point
        try:
            with self.builder.at(Block(point.block)) as block:
                yield
        finally:
            self.revisited = outer
        self.late.setdefault(point.after, []).extend(block.nodes)

    def loop_inside(self, outer: Block) -> Block | None:
        """The outermost repeating block around the current one that `outer` is not part of."""
        found, block = None, self.builder.block
        while block is not outer and block.parent is not None:
            if block.repeats and not block.encloses(outer):
                found = block
            block = block.parent
        return found

    def follows(self, earlier: Block) -> bool:
        """Whether `earlier` encloses this block, and no code between them runs more than once."""
        block: Block | None = self.builder.block
        while block and block is not earlier and not (block.repeats or block in self.paths):
            block = block.parent
        return block is earlier

    def only_in_last_trip(self, block: Block, body: Block) -> bool:
        return any(body is loop and last.encloses(block) for last, loop in self.last_trips.items())

    def check_reachable(self, home: Block, what: str) -> None:
        """Refuses something that a loop made on one of its paths, and others in another form."""
        block: Block | None = home if self.forks else None
        while block and not block.encloses(self.builder.block):
            if block in self.forks:
                text = f"{what} was made in a loop that has conditions, and is used after that loop"
                advice = "keep it in a tensor that is declared before the loop"
                self.refuse(FeError(ValueError(f"{text}\nhelp: {advice}")))
            block = block.parent

    # Loops and branches

    @property
    def depth(self) -> int:
        return len(self._constructs)

    @property
    def nesting(self) -> int:
        """How many loops and branches of the IR will enclose the current block."""
        return self.depth

    def check_nesting(self) -> None:
        if self.nesting >= MAX_NESTING:
            text = f"run-time loops and branches are nested past the limit of {MAX_NESTING}"
            raise FeError(ValueError(f"{text}\nnote: each `elif` nests in the branch before it"))

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Emits into a side of a branch that the program does not spell out."""
        self.opened[block] = self.revisited or self.here()
        block.nodes.append(start := Mark())
        with self.at(Point(block, start)) if self.revisited else self.builder.at(block):
            yield

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        """Emits what is to happen only where `condition` is not zero."""
        condition, then = self.visible(condition), Block(self.block)
        with self.inside(then):
            yield
        self.builder.branch(condition, then, Block(self.block))

    def require(self, condition: Expr, message: str, position: ir.Position | None = None) -> None:
        """Makes the launch fail with `message`, if it gets here while `condition` is zero."""
        site = ir.Site("value", "", message, position or user_position())
        self.builder.check(site, [scalar.equal(self.visible(condition), 0)], ZERO, ZERO)

    def require_equal(self, left: Expr, right: Expr, reason: str) -> None:
        """Two sizes must agree. Unless a branch avoids that, a launch compares them first."""
        if left is right:
            return
        if self._is_unconditional and left.syms | right.syms <= {*self.builder.dims}:
            self.axes.identify(left, right, reason, user_position())
        else:
            text = f"the sizes {left} and {right} differ, but {reason}"
            self.require(scalar.equal(left, right), text)

    def stretched(self, sizes: Sequence[Expr], fixed: Sequence[Expr]) -> list[bool]:
        """Which sizes are 1 in this call, and meet another. The trace serves only such calls."""
        return self.axes.stretched(sizes, fixed, self._is_unconditional)

    @property
    def _is_unconditional(self) -> bool:
        block = self.block
        while block.repeats and block.parent:
            block = block.parent
        return block is self.start.block

    def open(self, block: Block) -> Block:
        """Enters a loop's body or a side of a branch, which is a scope for options too."""
        self.check_nesting()
        scope = options.Scope().__enter__()
        self._constructs.append(_Construct(block, self.block, scope, user_position()))
        self.opened.setdefault(block, self.here())
        self.builder.block = block
        return block

    def close(self, block: Block) -> Point:
        """Leaves `block`, and gives its end."""
        if not self._constructs or self._constructs[-1].block is not block:
            raise self._left_early()
        end, construct = self.mark(), self._constructs.pop()
        construct.scope.__exit__()
        self.builder.block = construct.outer
        return end

    def unwind(self, depth: int) -> None:
        """Abandons the loops and branches that an exception has left open beyond `depth`."""
        while self.depth > depth:
            self.close(self._constructs[-1].block)

    def _left_early(self) -> FeError:
        position = self._constructs[-1].position if self._constructs else None
        where = f" at {position.file}:{position.line}" if position else ""
        text = f"the run-time loop or branch{where} was left early"
        return FeError(RuntimeError(f"{text}, by `break`, `return` or an exception"))

    # Scalars

    def visible(self, e: Expr) -> Expr:
        """`e` in terms of symbols that are in scope."""
        if not e.terms:
            return e
        block, homes = self.builder.block, self.builder.home
        hidden = [sym for sym in e.syms if sym not in homes or not homes[sym].encloses(block)]
        if not hidden:
            return e
        hidden.sort(key=lambda sym: sym.key)
        return scalar.substitute(e, {sym: self._recall(sym) for sym in hidden})

    def _recall(self, sym: Sym) -> Expr:
        if (home := self.builder.home.get(sym)) is None:
            if (size := self.axes.size(sym)) is not None:
                return self.visible(size)
            if sym in self.promised:
                self.bound[sym] = self.promised.pop(sym)()
            return self.visible(self.bound[sym]) if sym in self.bound else self._unbound(sym)
        self.check_reachable(home, f"the scalar {sym.name}")
        if sym not in self._escaped:
            var = self._escaped[sym] = ir.Var(sym.name, sym.lo, sym.hi)
            self.homes[var] = self.homes[sym]
            with self.at(self.homes[var]):
                self.builder.set(var, sym.expr)
        return self.defined(self.builder.get(self._escaped[sym]), Origin(sym, 0))

    def _unbound(self, sym: Sym) -> Expr:
        """A symbol that nothing defines is 0, but not while compiling: it fixes no shape."""
        if sym.upper or not sym.lo <= 0 <= sym.hi:
            return ZERO
        with self.at(self.start):
            self.builder.emit(ir.GetVar(sym, ir.Var(sym.name, 0, 0)))
            return self.defined(sym.expr)

    def _abbreviation(self, e: Expr) -> Expr:
        # By way of a tile, since the passes would put a variable's value back in its place.
        tile = self.builder.splat(self.visible(e), Type.I64, [1])
        return self.defined(self.builder.extract(tile, "scalar"))

    def defined(self, e: Expr, origin: Origin | None = None) -> Expr:
        """Notes that the latest node defines the symbol `e`."""
        (sym,) = e.syms
        self.homes[sym] = self.revisited or self.here()
        self.builder.home[sym] = self.block
        if origin:
            self._origins[sym] = origin
        return e

    def spelling(self, e: Expr, *, versions: bool = False) -> Expr:
        """`e` with one symbol for all that were read from one place, or from one state of it."""
        alike = {
            sym: self._alike.setdefault(origin if versions else origin.place, sym.expr)
            for sym in e.syms
            if (origin := self._origins.get(sym))
        }
        return scalar.substitute(self.axes.resolved(e), self.bound | alike)

    def contents(self, handle: Any) -> str:
        """What to print after a tensor's type, where its data is known."""
        return ""

    # The whole

    def enter(self) -> Callable[[], None]:
        """Makes this the current trace, and gives the function that ends that."""
        if _thread.trace is not None:
            raise FeError(RuntimeError("a kernel cannot be recorded or launched inside another"))
        held = lock()
        held.acquire()
        _thread.trace = self
        assume = symbolic.assume.set(self.guesses.value)
        abbreviate = symbolic.abbreviate.set(self._abbreviation)

        def leave() -> None:
            if self._constructs:
                self._constructs[0].scope.__exit__()
            _thread.trace = None
            held.release()
            symbolic.assume.reset(assume)
            symbolic.abbreviate.reset(abbreviate)

        return leave

    def finish(self, name: str) -> ir.Function:
        if self._constructs:
            raise self._left_early()
        self.guesses.check(self.refuse)
        for check in self.final_checks:
            check()
        function = self.builder.finish(name)
        function.body = self._spliced(function.body)
        rewriting.substitute(function, self.axes.known())
        return function

    def _spliced(self, nodes: list[ir.Node]) -> list[ir.Node]:
        result = []
        for node in nodes:
            if not isinstance(node, Mark):
                for inner in ir.blocks(node):
                    inner[:] = self._spliced(inner)
                result.append(node)
            if node in self.late:
                result += self._spliced(self.late[node])
        return result


class _Thread(threading.local):
    trace: Trace | None = None
    idle: weakref.ref[Trace] | None = None


_thread = _Thread()
_lock = threading.RLock()


def lock() -> threading.RLock:
    """Held while a kernel is traced."""
    return _lock


def _renew_lock() -> None:
    global _lock  # the thread that held it does not exist in a forked child
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def active() -> Trace | None:
    """The trace of the kernel that this thread is in."""
    return _thread.trace


@contextmanager
def suspended() -> Iterator[None]:
    """Steps outside the active trace, so that an unrelated kernel can be traced and run."""
    outer, _thread.trace = _thread.trace, None
    try:
        yield
    finally:
        _thread.trace = outer


def current() -> Trace:
    """The active trace, or outside kernels one that lives as long as the tensors made in it."""
    found = _thread.trace or (_thread.idle() if _thread.idle else None)
    if found is None:
        found = Trace()
        _thread.idle = weakref.ref(found)
    return found


def builder() -> Builder:
    return current().builder


def integer(x: SymInt) -> Expr:
    """The expression of a user's integer, made visible in the current block."""
    e = symbolic.to_expr(x)
    return current().visible(e) if e.terms else e
