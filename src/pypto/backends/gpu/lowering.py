"""Lowers a function to a buffer IR in which all work is done by nests of one output."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence

from pypto.analysis import effects
from pypto.backends.gpu import loops, sorting, statements
from pypto.ir import nests, rewriting, scalar
from pypto.ir import tile as ir
from pypto.ir.expr import ONE, ZERO, Sym
from pypto.ir.types import Type
from pypto.passes import compiler_pass
from pypto.passes.bufferize import lowering
from pypto.passes.tile import (
    accumulating,
    aliasing,
    copies,
    dead_code,
    flattening,
    forwarding,
    strides,
    tiling,
    updates,
    zeroing,
)

# Takes a block, and the locals of the innermost loop around it, which it may add to.
_Rewrite = Callable[[list[ir.Node], list[ir.Buffer]], list[ir.Node]]


def lower(function: ir.Function, pattern: aliasing.Pattern) -> nests.Program:
    function = aliasing.apply(function, pattern)
    # The later passes count on this one to see through variables and first iterations.
    function = forwarding.run(function)
    function = dead_code.run(function)
    function = flattening.run(function, pattern.spacings)
    function = tiling.run(function)
    function = updates.run(function)
    function = copies.run(function)
    # Only a read makes zeros necessary, so dead loads must be gone.
    function = zeroing.run(function)
    if any(map(_branches_at_its_end, ir.walk(function.body))):
        function = dead_code.run(forwarding.run(function, peels_last=_branches_at_its_end))
    # The passes above see better through one scatter than through its parts.
    function = accumulating.run(function)
    function = strides.run(function, pattern.spacings)

    program = lowering.run(function, for_cpu=False)

    program = _rewritten(program, _without_vector_products)
    program = _rewritten(program, _without_sorts)
    program = _rewritten(program, _with_last_iterations_sunk)
    program = _rewritten(program, _Accumulator(program).run)
    fetched = host_syms(program.body)
    return _rewritten(program, lambda block, own: _with_lasting_lets(block, own, fetched))


def _branches_at_its_end(loop: ir.Node) -> bool:
    """Whether it is an innermost loop that tests `is_loop_end` before a matmul.

    The branch, such as that for a causal mask, would cost every iteration its registers.
    """
    if not isinstance(loop, ir.For) or any(isinstance(x, ir.For) for x in ir.walk(loop.body)):
        return False
    ends = [k for k, x in enumerate(loop.body) if _is_for_the_end(x, loop)]
    return bool(ends) and any(isinstance(x, ir.Matmul) for x in loop.body[ends[0] :])


def _is_for_the_end(node: ir.Node, loop: ir.For) -> bool:
    """Whether it is a branch that only the last iteration takes."""
    if not isinstance(node, ir.If) or loop.count.wraps:
        return False
    earlier = scalar.counter("earlier", loop.count - 1).expr
    return scalar.substitute(node.condition, {loop.index: earlier}) is ZERO


@compiler_pass
def _rewritten(program: nests.Program, rewrite: _Rewrite) -> nests.Program:
    """Applies `rewrite` to each block, innermost first."""

    def visit(block: Sequence[ir.Node], own: list[ir.Buffer]) -> list[ir.Node]:
        return rewrite([inside(node, own) for node in block], own)

    def inside(node: ir.Node, own: list[ir.Buffer]) -> ir.Node:
        if not isinstance(node, nests.For):
            return rewriting.with_blocks(node, lambda block: visit(block, own))
        body = visit(node.body, private := list(node.locals))
        return dataclasses.replace(node, body=body, locals=tuple(private))

    body = visit(program.body, own := list(program.locals))
    return dataclasses.replace(program, body=body, locals=tuple(own))


def _without_vector_products(block: list[ir.Node], own: list[ir.Buffer]) -> list[ir.Node]:
    """A single row or column leaves tensor cores nothing to do, so it becomes a plain sum."""

    def plain(node: ir.Node) -> ir.Node:
        if not isinstance(node, nests.Contraction):
            return node
        if min(statements.top(axis) for axis in (node.m, *node.n)) > 1:
            return node
        dtype, (depth,) = node.total.dtype, node.k
        term = nests.Apply(dtype, "mul", tuple(_converted(x, dtype) for x in node.factors))
        axes = tuple(axis for axis in node.axes if axis is depth or axis.hi is not ONE)
        fixed = {axis.index: ZERO for axis in node.axes if axis not in axes}
        output = node.outputs[0]._replace(value=term)
        nest = nests.Nest(axes, (output,), axes.index(depth), position=node.position)
        return rewriting.Rewriter(lambda value: rewriting.substituted(value, fixed)).nest(nest)

    return list(map(plain, block))


def _converted(value: nests.Value, dtype: Type) -> nests.Value:
    return value if value.dtype is dtype else nests.Apply(dtype, "convert", (value,))


def _without_sorts(block: list[ir.Node], own: list[ir.Buffer]) -> list[ir.Node]:
    parts = (sorting.lower(x, own) if isinstance(x, nests.Sort) else [x] for x in block)
    return [node for part in parts for node in part]


def _with_last_iterations_sunk(block: list[ir.Node], own: list[ir.Buffer]) -> list[ir.Node]:
    """Moves a closing `if is_loop_end` behind its loop, whose loads can then be pipelined."""
    out: list[ir.Node] = []
    for node in block:
        if not (isinstance(node, nests.For) and _ends_specially(node)):
            out.append(node)
            continue
        *body, last = node.body
        used = effects.buffers_read([last]) | effects.buffers_written([last])
        own += (buffer for buffer in node.locals if buffer in used)
        kept = tuple(buffer for buffer in node.locals if buffer not in used)
        index = nests.Let(node.index, nests.Index(Type.I64, node.count - 1))
        out.append(dataclasses.replace(node, body=body, locals=kept))
        out.append(ir.If(scalar.less(0, node.count), [index, last], []))
    return out


def _ends_specially(loop: nests.For) -> bool:
    if loop.parallel or not loop.body or needs_host([loop]):
        return False
    *body, last = loop.body
    if not (isinstance(last, ir.If) and _is_for_the_end(last, loop)) or last.otherwise:
        return False
    return effects.uses([last]).isdisjoint(effects.syms_defined(body))


class _Accumulator:
    """Turns `total = total + a @ b` into one nest, and a loop of just that into one pipeline."""

    def __init__(self, program: nests.Program) -> None:
        self.uses = Counter(b for node in ir.walk(program.body) for b in nests.buffers(node))

    def run(self, block: list[ir.Node], own: list[ir.Buffer]) -> list[ir.Node]:
        out: list[ir.Node] = []
        for node in block:
            if out and (joined := self.joined(out[-1], node)):
                out[-1] = joined
            else:
                out.append(loops.pipelined(node) if isinstance(node, nests.For) else node)
        return out

    def joined(self, product: ir.Node, add: ir.Node) -> nests.Contraction | None:
        if (
            not (isinstance(product, nests.Contraction) and type(add) is nests.Nest)
            or product.initial
        ):
            return None
        (made,), (out,) = product.outputs, add.outputs
        kept = [axis for k, axis in enumerate(product.axes) if k != product.along]
        if out.mode != "store" or [x[1:] for x in kept] != [x[1:] for x in add.axes]:
            return None
        terms = [out.target, out.value] if out.combine == "add" else []
        if not out.combine and isinstance(out.value, nests.Apply) and out.value.op == "add":
            terms = list(out.value.operands)
        renamed = {old.index: new.index.expr for old, new in zip(add.axes, kept)}
        places = {
            (x.buffer, x.dtype, scalar.substitute(x.offset, renamed))
            for x in terms
            if isinstance(x, nests.Access) and not x.limits and not x.lookups
        }
        total = dataclasses.replace(
            out.target, offset=scalar.substitute(out.target.offset, renamed)
        )
        if (
            places != {(x.buffer, made.target.dtype, x.offset) for x in (made.target, total)}
            or self.uses[made.target.buffer] != 2
            or total.buffer.volatile
            or total.buffer in nests.buffers(product)
        ):
            return None
        return dataclasses.replace(product, outputs=(made._replace(target=total),), initial=total)


def needs_host(block: Sequence[ir.Node]) -> bool:
    return any(isinstance(node, nests.HostCall | nests.Allocate) for node in ir.walk(block))


def host_syms(block: Sequence[ir.Node]) -> set[Sym]:
    """The integers without which the host cannot do its part."""
    nodes = (node for node in ir.walk(block) if needs_host([node]))
    return set().union(*map(effects.syms_used, nodes))


def _with_lasting_lets(
    block: list[ir.Node], own: list[ir.Buffer], fetched: set[Sym]
) -> list[ir.Node]:
    """Makes each `Let` one that any later launch can repeat, or the host can read."""
    out: list[ir.Node] = []
    later: set[ir.Buffer] = set()
    for node in reversed(block):
        later |= effects.buffers_written([node])
        if isinstance(node, nests.Let) and (
            node.sym in fetched or not later.isdisjoint(nests.buffers(node))
        ):
            own.append(ir.Buffer(node.sym.name, Type.I64, 1))
            saved = nests.Access(Type.I64, own[-1], ZERO)
            save = nests.Output(saved, _converted(node.value, Type.I64))
            out += [nests.Let(node.sym, saved), nests.Nest((), (save,), position=node.position)]
        else:
            out.append(node)
    return out[::-1]
