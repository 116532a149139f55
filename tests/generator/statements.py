"""Writes the statements of a random kernel, in either form, as source that reproduces it."""

import math
from contextlib import ExitStack, contextmanager

from generator.values import FLOATS, SMALL, Tensor, Values
from generator.writer import Parameter

# The table holds indices, lengths and offsets, and `wild` offsets near the ends of their range.
TABLE = Parameter("table", [40, 40], "INT32", values=range(-2, 9))
_EXTREMES = (-(2**63), 2**63 - 1, 2**62, -(2**62) - 3, 2**57 - 1, 2**32, -1, 2**31)
WILD = Parameter("wild", [8], "INT64", values=_EXTREMES)


class Statements(Values):
    def __init__(self, rng, real, recorded):
        super().__init__(rng, real, recorded)
        self.conditions = 0

    def program(self):
        params = []
        for k in range(self.rng.randint(3, 5)):
            shape = self.shape(2 if k < 2 else None)
            shape[0] *= self.rng.randint(1, 4)
            params.append(Tensor(f"x{k}", shape, self.dtype(), dynamic=self.chance(0.5)))
        if self.chance(0.5):
            params[1].shape, params[1].dtype = params[0].shape, params[0].dtype
        self.params, self.scope.memory = params, list(params)
        self.scope.scalars = [f"{x.name}.shape[0]" for x in params if x.dynamic][:1]
        self.block(self.rng.randint(1, 4))
        declared = [Parameter(x.name, x.shape, x.dtype, (0,) * x.dynamic) for x in params]
        return self.finish([*declared, TABLE, WILD])

    @contextmanager
    def nested(self, header):
        outer, self.scope = self.scope, self.scope.inner()
        with super().nested(header):
            yield
        self.scope = outer

    def block(self, length):
        for _ in range(length):
            kinds = [self.compute] * 4 + [self.store] * 2 + [self.declare, self.move, self.move]
            kinds += [self.local, self.alias, self.read, self.read, self.update_rows, self.count_up]
            kinds += [self.show] * (not self.real)
            if self.depth < 4:
                kinds += [self.loop] * (8 if self.depth == 1 else 2) + [
                    self.branch,
                    self.accumulate,
                ]
                kinds += [self.tiling] * (8 if self.depth == 1 else 1)
                kinds += [self.paging] * (3 if self.depth == 1 else 0)
                kinds += [self.routing] * (self.depth == 1)
            self.rng.choice(kinds)()
        self.store()

    def chain(self):
        for _ in range(self.rng.randint(0, 3)):
            self.compute()
        return self.compute()

    # Memory

    def store(self, x=None):
        x = x or self.chain()
        if all(len(target.shape) != len(x.shape) for target in self.scope.memory):
            shape = [math.prod(x.shape[:-1]), x.shape[-1]]
            x = self.define(f"p.reshape({x.name}, {shape})", shape, x.dtype, x.bound)
        target = self.rng.choice([y for y in self.scope.memory if len(y.shape) == len(x.shape)])
        x = self.converted(self.small(x), target.dtype)
        offsets = self.offsets(x.shape)
        if self.chance(0.15) and target.dtype in ("FP32", "DOUBLE"):
            # Signs keep the sums small however often they are added to.
            self.line(f"p.atomic_add(p.clip({x.name}, -1, 1), {offsets}, {target.name})")
        elif self.chance(0.08) and target in self.params:
            self.store_whole(x, target)
        else:
            self.line(f"p.assemble({x.name}, {offsets}, {target.name})")

    def store_whole(self, x, target):
        """A value of another size may take the parameter's place, until one that fits follows."""
        if target.dynamic or math.prod(x.shape) == math.prod(target.shape):
            self.line(f"{target.name}[:] = {x.name}")
            return
        kept = self.fresh("k")
        self.line(f"{kept} = p.clone({target.name})")
        self.line(f"{target.name}[:] = {x.name}")
        self.line(f"p.assemble({target.name}, {[0] * len(x.shape)}, {kept})")
        self.line(f"{target.name}[:] = {kept}")

    def local(self):
        shape, name = self.shape(), self.fresh("m")
        shape[0] *= self.rng.randint(1, 3)
        local = Tensor(
            name, shape, self.dtype(), dynamic=bool(self.scope.scalars) and self.chance(0.5)
        )
        rows = f"p.min({self.rng.choice(self.scope.scalars)}, 50)" if local.dynamic else shape[0]
        self.line(f"{name} = p.tensor([{rows}, *{shape[1:]}], p.DT_{local.dtype})")
        self.scope.memory += [local] * 3
        if self.chance(0.7):
            with self.looping():
                part = self.small(self.operand([self.size(), *shape[1:]], local.dtype))
                self.line(f"p.assemble({part.name}, {self.offsets(part.shape)}, {name})")
            self.store(self.view(local, shape))

    def alias(self):
        x = self.rng.choice(self.scope.memory)
        width = self.rng.choice([x.shape[-1], math.prod(x.shape[1:]), self.size()])
        alias = Tensor(self.fresh("a"), [-(-math.prod(x.shape) // width), width], x.dtype)
        self.line(f"{alias.name} = p.reshape({x.name}, {alias.shape}, inplace=True)")
        self.scope.memory += [alias] * 2

    def update_rows(self):
        cache, out = self.rng.sample(self.params[:2], 2)
        rows = self.rng.randint(1, 6)
        source = self.converted(
            self.small(self.operand([rows, cache.shape[1]], cache.dtype)), cache.dtype
        )
        if self.chance(0.3):
            self.line(f"p.index_put_({cache.name}, [{self.index([rows]).name}], {source.name})")
            return
        index = f"p.view(table, [{rows}, 1], {self.offsets([rows, 1])})"
        if (out.shape, out.dtype) != (cache.shape, cache.dtype):
            out = cache
        self.line(f"{out.name}.move(p.scatter_update({cache.name}, -2, {index}, {source.name}))")

    # Variables

    def declare(self, like=None):
        x = self.small(like or self.numeric())
        variable = Tensor(self.fresh("v"), x.shape, x.dtype)
        forms = [f"p.tensor({x.shape}, p.DT_{x.dtype})", f"p.clone({x.name})"]
        self.line(f"{variable.name} = {self.rng.choice(forms)}")
        self.scope.variables.append(variable)
        if self.chance(0.2):
            self.scope.memory.append(variable)
        return variable

    def move(self):
        if not self.scope.variables:
            self.declare()
        variable = self.rng.choice(self.scope.variables)
        x = self.operand(variable.shape, variable.dtype)
        if self.chance(0.6):
            x = self.define(f"{variable.name} + {x.name}", x.shape, x.dtype, x.bound + SMALL)
        x = self.small(x)
        if self.recorded or self.chance(0.6):
            self.line(f"{variable.name}[:] = {x.name}")
        else:
            self.line(f"{variable.name} = p.clone({x.name})")

    def read(self):
        name = self.fresh("s")
        if self.chance(0.2):
            self.line(f"{name} = wild[{self.rng.randrange(8)}]")
        else:
            self.line(f"{name} = table[{self.scalar(39)}, {self.rng.randrange(40)}]")
        self.scope.scalars.append(name)

    def show(self):
        x = self.converted(self.tile(), "INT32")
        self.line(f"p.pass_verify_print({x.name}, {self.scalar(9)})")

    def count_up(self):
        if self.recorded:
            return
        if self.scope.counters and self.chance(0.7):
            self.line(f"{self.rng.choice(self.scope.counters)} += {self.rng.randint(1, 3)}")
        else:
            self.scope.counters.append(self.fresh("n"))
            self.line(f"{self.scope.counters[-1]} = {self.rng.randint(0, 2)}")

    # Control

    @contextmanager
    def looping(self):
        name = self.fresh("i")
        stop = self.rng.choice(
            [str(self.rng.randint(0, 6))] * 2 + [f"p.max(p.min({self.scalar(5)}, 5), -1)"]
        )
        header = f"for {name} in p.loop({self.rng.choice(['', '', '', '', '1, '])}{stop}):"
        if self.chance(0.1):
            header = f"for {name}, _ in p.loop_unroll({stop}, unroll_list=[2]):"
        elif self.chance(0.05):
            header = f"for {name} in p.loop({stop}, 0, -2):"
        with self.nested(header):
            self.scope.indices.append(name)
            yield name

    def loop(self):
        with self.looping():
            self.block(self.rng.randint(0, 3))

    def tiling(self):
        """The usual shape of a kernel: each iteration fills its own tile of an output."""
        target = self.rng.choice(self.params)
        with ExitStack() as loops:
            for _ in range(self.rng.randint(1, min(len(target.shape), 2))):
                loops.enter_context(self.looping())
            if self.chance(0.8):
                self.scope.memory = [x for x in self.scope.memory if x is not target]
                self.scope.memory = self.scope.memory or [target]
            x = self.chain()
            if len(x.shape) != len(target.shape):
                x = self.operand(self.shape(len(target.shape)), x.dtype)
            x = self.converted(self.small(x), target.dtype)
            self.line(f"p.assemble({x.name}, {self.offsets(x.shape)}, {target.name})")

    def paging(self):
        """Each iteration reads from the table where it is to write."""
        target = self.rng.choice(self.params[:2])
        with self.looping() as index, ExitStack() as loops:
            if self.chance(0.8):
                self.scope.memory = [x for x in self.scope.memory if x is not target] or [target]
            start, rows = self.fresh("s"), self.rng.randint(1, 3)
            self.line(f"{start} = table[{index}, {self.rng.randrange(40)}]")
            self.scope.scalars.append(start)
            if self.chance(0.3):
                start += f" + {loops.enter_context(self.looping())}"
            x = self.small(self.operand([rows, target.shape[1]], target.dtype))
            x = self.converted(x, target.dtype)
            if self.chance(0.5):
                slots = f"p.view(table, [{rows}, 1], [{index} * {rows}, {self.scalar(39)}])"
                self.line(f"p.scatter_update({target.name}, -2, {slots}, {x.name})")
            else:
                step = self.rng.randint(1, rows)
                self.line(f"p.assemble({x.name}, [({start}) * {step}, 0], {target.name})")

    def routing(self):
        """Each iteration adds to rows that the table names, as the experts of a mixture do."""
        target = self.rng.choice(self.params[:2])
        if target.dtype not in ("FP32", "DOUBLE", "INT32"):
            return
        with self.looping() as index:
            if self.chance(0.8):
                self.scope.memory = [x for x in self.scope.memory if x is not target] or [target]
            rows, start = self.rng.randint(1, 5), self.pick(index, index, f"table[{index}, 0]")
            places = self.let(f"p.reshape(p.view(table, [1, {rows}], [{start}, 0]), [{rows}])")
            x = self.operand([rows, target.shape[1]], target.dtype)
            # Signs keep the sums small however often they are added to.
            self.line(f"p.index_add_({target.name}, 0, {places}, p.clip({x.name}, -1, 1))")

    def can_branch(self, conditions):
        """The recording form runs a body once for each combination of its conditions."""
        self.conditions += conditions
        return not self.recorded or self.conditions <= 3

    def branch(self):
        if (self.recorded and not self.scope.indices) or not self.can_branch(1):
            return
        tests = [f"p.symbolic_scalar({self.scalar(4)}) {op} {self.scalar(4)}" for op in ("<", "==")]
        tests += [f"p.is_loop_{end}({i})" for i in self.scope.indices for end in ("begin", "end")]
        with self.nested(f"if p.cond({self.rng.choice(tests)}):"):
            self.block(self.rng.randint(0, 2))
        if self.chance(0.5):
            with self.nested("else:"):
                self.block(self.rng.randint(0, 2))

    def accumulate(self):
        """State that is set in the first iteration and stored in the last."""
        if not self.can_branch(2):
            return
        total = Tensor(self.fresh("v"), self.shape(2), self.dtype(FLOATS))
        self.line(f"{total.name} = p.tensor({total.shape}, p.DT_{total.dtype})")
        with self.looping() as index:
            part = self.small(self.operand(total.shape, total.dtype))
            with self.nested(f"if p.cond(p.is_loop_begin({index})):"):
                self.line(f"{total.name}[:] = {part.name}")
            with self.nested("else:"):
                self.line(
                    f"{total.name}[:] = p.clip({total.name} + {part.name}, -{SMALL}, {SMALL})"
                )
            with self.nested(f"if p.cond(p.is_loop_end({index})):"):
                self.scope.indices.pop()
                self.store(total)
        self.scope.variables.append(total)
