"""Writes the loops of a nest, and what it does across the points of a block."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from pypto.analysis import effects
from pypto.backends.gpu import elementwise, statements
from pypto.backends.gpu.memory import Memory
from pypto.backends.gpu.points import Location, Points, stored_type
from pypto.backends.gpu.source import Block, spelt
from pypto.ir import nests, primitives, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Expr, Sym
from pypto.ir.types import Type

# Triton lays a factor out for the narrowest load that it stems from, which fails for F64. This
# copy hides where it stems from.
_OPAQUE = 'tl.inline_asm_elementwise("mov.b64 $0, $1;", "=d,d", [{}], tl.float64, False, 1)'


def scalar_value(memory: Memory, value: nests.Value) -> str:
    result = Points(memory, nests.Nest((), ()), {}, []).value(value)
    return elementwise.convert(memory.source, result, value.dtype, Type.I64).name


class Loops:
    """Axes with `starts` take a single block. Others get a loop, that of the sum innermost."""

    def __init__(
        self, memory: Memory, nest: nests.Nest, starts: Mapping[int, Expr], sides: Sequence[int]
    ) -> None:
        self.memory, self.s, self.nest, self.sides = memory, memory.source, nest, sides
        (self.out,), self.fixed = nest.outputs, starts
        self.starts: dict[int, Expr] = {}
        self.looped: set[int] = set()

    def emit(self, ordered: Sequence[int]) -> None:
        """Points of a scatter may collide along the `ordered` axes."""
        nest, out, memory = self.nest, self.out, self.memory
        memory.prepare(effects.buffers_read([nest]), [out.target.buffer])
        with ExitStack() as loops:
            for k in range(len(nest.axes)):
                if k != nest.along:
                    loops.enter_context(self.axis(k, pipelined=not ordered))
            if isinstance(nest, nests.Contraction):
                self.multiply(nest)
            elif out.mode != "store":
                self.reduce() if out.mode == "reduce" else self.scan()
            elif ordered:
                self.scatter(ordered[-1])
            else:
                at = self.points()
                value = at.value(out.value)
                at.write(
                    out.target, self.updated(at.read(out.target), value) if out.combine else value
                )

    def has_loop(self, k: int) -> bool:
        return k not in self.fixed and statements.span(self.nest.axes[k]) > self.sides[k]

    @contextmanager
    def axis(self, k: int, *, pipelined: bool = True) -> Iterator[None]:
        _, lo, hi = self.nest.axes[k]
        self.starts[k] = self.fixed.get(k, lo)
        if self.has_loop(k):
            count = scalar.ceil_divide(hi - lo, self.sides[k])
            index = scalar.counter("step", count)
            self.starts[k] += index.expr * self.sides[k]
            self.looped.add(k)
            self.memory.changed(effects.buffers_written([self.nest]))
            with self.memory.optional(), self.s.loop(index, count, pipelined=pipelined):
                yield
        else:
            yield
        del self.starts[k]

    def points(self) -> Points:
        return Points(self.memory, self.nest, dict(self.starts), self.sides, set(self.looped))

    def variable(self, value: Block) -> Block:
        self.s.line(f"{(name := self.s.fresh('v'))} = {value.name}")
        return Block(name, value.axes)

    def assign(self, variable: Block, value: Block) -> None:
        self.s.line(f"{variable.name} = {value.name}")

    # Combining

    def combined(self, a: Block, b: Block) -> Block:
        assert self.out.combine
        return self.s.apply(elementwise.COMBINATIONS[self.out.combine], a, b)

    def updated(self, old: Block, new: Block) -> Block:
        dtype = self.out.target.dtype
        wide = Type.F32 if dtype.is_half else Type.U8 if dtype is Type.BOOL else dtype
        operands = (elementwise.convert(self.s, x, dtype, wide) for x in (old, new))
        return elementwise.convert(self.s, self.combined(*operands), wide, dtype)

    def identity(self, *, empty: bool = False) -> Block:
        assert self.out.combine
        dtype = self.out.value.dtype
        return self.s.constant(primitives.identity(self.out.combine, dtype, empty=empty), dtype)

    def accumulator(self, k: int, at: Points, axes: Sequence[int]) -> tuple[Block, Type]:
        """A variable that starts as the identity for the loop along `k`, and its type."""
        trips, dtype = statements.span(self.nest.axes[k]) // self.sides[k], self.out.value.dtype
        wide = Type.F64 if nests.drifts(self.out, trips) else dtype
        start = elementwise.convert(self.s, self.identity(), dtype, wide)
        return self.variable(at.spread(start, axes)), wide

    def folded(self, x: Block, k: int, op: ir.Combine | None) -> Block:
        if k not in x.axes:
            return x
        name = self.s.let(f"tl.reduce({x.name}, {x.axes.index(k)}, combine_{op})")
        return Block(name, tuple(j for j in x.axes if j != k))

    def terms(self, at: Points, k: int) -> Block:
        """With the identity at the points that do not exist."""
        value = at.where(at.exists(k), at.value(self.out.value), self.identity())
        return at.spread(value, {k} & set(at.axes))

    def reduce(self) -> None:
        s, k, outer, dtype = self.s, self.nest.along, self.points(), self.out.value.dtype
        assert k is not None
        if self.has_loop(k):
            axes = (*outer.axes, *([k] if self.sides[k] > 1 else []))
            total, wide = self.accumulator(k, outer, axes)
            with self.axis(k):
                terms = elementwise.convert(s, self.terms(self.points(), k), dtype, wide)
                self.assign(total, self.combined(total, terms))
            total = elementwise.convert(s, total, wide, dtype)
        else:
            with self.axis(k):
                total = self.terms(self.points(), k)
            if len(total.axes) == 3 and self.out.combine == "add":
                # Triton would take a bare sum of products for a matmul, and shorten it to TF32.
                total = self.combined(self.identity(), total)
        result = self.folded(total, k, self.out.combine)
        runs = scalar.less(*self.nest.axes[k][1:])
        if runs is not ONE and self.out.combine in ("min", "max"):
            result = outer.where([self.s.test(runs)], result, self.identity(empty=True))
        outer.write(self.out.target, result)

    def scan(self) -> None:
        s, k, outer, dtype = self.s, self.nest.along, self.points(), self.out.value.dtype
        assert k is not None
        before, wide = self.accumulator(k, outer, outer.axes) if self.has_loop(k) else (None, dtype)
        with self.axis(k):
            at = self.points()
            result = self.terms(at, k)
            if k in result.axes:
                call = (
                    f"tl.associative_scan({{}}, {result.axes.index(k)}, combine_{self.out.combine})"
                )
                result = s.apply(call, result)
            if before:
                result = self.combined(before, elementwise.convert(s, result, dtype, wide))
            at.write(self.out.target, elementwise.convert(s, result, wide, dtype))
            if before:
                ends = [s.apply(f"{{}} == {self.sides[k] - 1}", at.lanes(k))] * (k in at.axes)
                last = at.where(ends, result, elementwise.convert(s, self.identity(), dtype, wide))
                self.assign(before, self.folded(last, k, self.out.combine))

    def multiply(self, nest: nests.Contraction) -> None:
        target, outer = self.out.target, self.points()
        m, k, n = range(len(nest.axes))[-3:]
        start = outer.value(nest.initial) if nest.initial else self.identity()
        total = self.variable(outer.spread(start, (m, n)))
        options = f"out_dtype={spelt(target.dtype)}"
        options += ', input_precision="ieee"' * (nest.factors[0].dtype.size >= 4)
        with self.axis(k):
            at = self.points()
            a, b = (self.factor(at, x, axes) for x, axes in zip(nest.factors, [(m, k), (k, n)]))
            self.s.line(f"{total.name} = tl.dot({a.name}, {b.name}, {total.name}, {options})")
        outer.write(target, total)

    def factor(self, at: Points, value: nests.Value, axes: tuple[int, int]) -> Block:
        """Zero past the end of K. A load is that already."""
        k, stored = len(self.nest.axes) - 2, value
        if isinstance(value, nests.Apply) and value.op == "convert":
            (stored,) = value.operands
        access, block = nests.plain_access(stored), at.value(value)
        in_memory = access and access.buffer not in self.memory.registers
        if not (access and in_memory and self.nest.axes[k].index in access.offset.syms):
            block = at.where(at.exists(k), block, self.s.constant(0, value.dtype))
        block = at.spread(block, axes)
        if value.dtype is Type.F64 and not (access is value and in_memory):
            return self.s.apply(_OPAQUE, block)
        return block

    def scatter(self, k: int) -> None:
        """Points that collide are written in turns, so that they take effect in order."""
        s, at, target = self.s, self.points(), self.out.target
        value, unit = at.value(self.out.value), stored_type(target)
        where = at.locate(target, unit)
        where = where._replace(masks=[*where.masks, *(x for j in at.axes for x in at.exists(j))])
        with ExitStack() as turns:
            if k in at.axes:
                turn, count = self.turns(at, where, k)
                turns.enter_context(s.loop(index := Sym("turn"), count, pipelined=False))
                where.masks.append(s.apply(f"{{}} == {s.syms[index]}", turn))
            if self.out.combine:
                self.memory.changed([target.buffer])
                old = elementwise.convert(s, at.load(where, target, unit), unit, target.dtype)
                value = self.updated(old, value)
            at.store(where, target, value)
            self.memory.barrier()

    def turns(self, at: Points, where: Location, k: int) -> tuple[Block, str]:
        """For each point, how many before it along `k` have its address. And the most, plus 1."""
        s, target = self.s, self.out.target
        step = at.linear(target.offset)[1].get(k, ZERO)
        key = s.apply(f"{{}}.to(tl.int64) * {s.operand(step)}", at.lanes(k))
        for part in where.looked_up:
            key = s.apply(f"{{}} + {{}} * {target.dtype.size}", key, part)
        # A point that writes nothing gets an address of its own.
        unique = s.apply(f"{{}}.to(tl.int64) + {s.operand(2**62)}", at.lanes(k))
        key = at.where([mask for mask in where.masks if k in mask.axes], key, unique)
        others = len(self.sides)  # a further axis, along which `k` runs again
        order = [i for i, j in enumerate(key.axes) if j != k] + [key.axes.index(k)]
        moved = s.let(f"tl.permute({key.name}, {order})") if len(order) > 1 else key.name
        rivals = Block(moved, (*(j for j in key.axes if j != k), others))
        earlier = s.apply("{} < {}", Block(at.lanes(k).name, (others,)), at.lanes(k))
        clashes = s.apply("(({} == {}) & {}).to(tl.int32)", key, rivals, earlier)
        turn = most = self.folded(clashes, others, "add")
        for j in reversed(turn.axes):
            most = self.folded(most, j, "max")
        return turn, s.let(f"{most.name} + 1")
