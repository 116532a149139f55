"""Writes a random kernel round a matrix product or a convolution.

Operands are small whole numbers or halves, so every order of summation is exact. A result is stored
as it is, unless a later product might read it: then only its four lowest bits are kept.
"""

from contextlib import ExitStack, contextmanager

from generator.factors import FLOATS, FP8, SCALES, Factors, Span, listed, sizes, spliced, whole
from generator.writer import FOUR_BITS, NUMBERS, is_among, summed_in

POWERS = range(1, 4)  # As FP8E8M0, these are 1, 2 and 4.
TINY = (1, 2, 3, 4, 5)
SIZES = {
    "b": (1, 2, 3, 7, 20),
    "m": (1, 1, 1, 1, 2, 3, 4, 5, 8, 13, 16, 17, 32, 40, 70),
    "n": (*TINY, 8, 16, 16, 24, 32, 33, 48, 64, 64, 70, 136, 272),
    "k": (*TINY, 8, 16, 16, 24, 32, 32, 33, 64, 64, 70, 96, 128, 256),
}
TILES = (1, 2, 3, 4, 8, 8, 16, 16, 16, 32, 32, 64)


class Contractions(Factors):
    def __init__(self, rng, recorded):
        super().__init__(rng, recorded)
        self.feeds_back = self.chance(0.35)  # A result may overwrite an operand.
        self.is_aligned = self.chance(0.35)  # Sizes are as round as those of real weights.
        self.totals = {}  # This has the size in the launch of each axis that is dynamic.

    def program(self):
        kinds = [self.product] * 3 + [self.tiled] * 4 + [self.linear] * 9
        self.pick(*kinds, self.recurrence, self.scan, *[self.convolution] * 3)()
        for x in self.params if self.chance(0.2) else ():
            x.has_nan = is_among(x.dtype, FLOATS) and self.chance(0.5)
        known = (f"    {x} = {self.extents.get(x, total)}" for x, total in self.totals.items())
        self.lines[:0] = known
        program = self.finish(self.params)
        if self.chance(0.8 if self.is_aligned else 0.35):
            constant = (k for k, x in enumerate(self.params) if not x.written)
            apart = (k for k in constant if k not in (program.shared or ()))
            program.prepacked = tuple(k for k in apart if self.chance(0.8))
        return program

    # Axes

    def extent(self, total):
        """A variable for the size of an axis, if that is to be dynamic."""
        if not self.chance(0.25):
            return None
        self.totals[name := self.fresh("n")] = total
        return name

    def length(self, size):
        """A valid extent that comes from data, and is often zero or full."""
        x = self.parameter([whole(1)], "INT32", range(-size // 4, size + size // 4 + 1))
        return self.let(f"p.max(p.min({x.name}[0], {size}), 0)")

    def span(self, size):
        """All of an axis in one tile, which may be partly valid."""
        if self.chance(0.8):
            return whole(size)
        if self.chance(0.5):
            return Span(size, size, valid=self.length(size))
        total = self.rng.randint(1, size)
        extent = self.extent(total)
        return Span(total, size, valid=extent and f"p.min({extent}, {size})", extent=extent)

    @contextmanager
    def walking(self, size, most, may_unroll=True):
        """A loop over the tiles of an axis. A few overlap, leave gaps, or stop short."""
        count = self.rng.randint(1 if self.chance(0.1) else 2, most)
        step = size if self.chance(0.85) else self.pick(max(size - 1, 1), size + 1, 2 * size)
        total = count * step - self.rng.randrange(step) * self.chance(0.4)
        extent, i = self.extent(total), self.fresh("i")
        stop = self.length(total) if self.chance(0.1) else extent or total
        unrolls = may_unroll and isinstance(stop, int) and count <= 3 and self.chance(0.15)
        loop = "range" if unrolls else "p.loop"
        if self.chance(0.5):
            header, start = f"{loop}({step * self.chance(0.05)}, {stop}, {step})", i
        else:
            header, start = f"{loop}(({stop} + {step - 1}) // {step})", f"{i} * {step}"
        with self.nested(f"for {i} in {header}:"):
            valid = self.let(f"p.min({stop} - {start}, {size})") if self.chance(0.6) else None
            yield i, Span(total, size, start, valid, extent)

    # Products

    def dtype(self):
        return self.pick(*FLOATS, *FLOATS, "BF16", "INT8", "INT8", "INT8", *FP8, "FP4_E2M1")

    def operand(self, batch, rows, columns, dtype):
        """Gives a tile, and whether it is stored transposed."""
        flipped = self.chance(0.4)
        spans = [*batch, *((columns, rows) if flipped else (rows, columns))]
        return self.factor(spans, dtype), flipped

    def multiplied(self, a, b, m, k, n, dtype, *, plain=False):
        """Gives the product and its type. A `plain` one is not rounded."""
        (a, a_trans), (b, b_trans) = a, b
        exact = summed_in(dtype)
        result, extras = exact, {}
        if not plain:
            if self.chance(0.2):
                extras["bias_tensor"] = self.load([whole(1), n], exact)
            if self.chance(0.15):
                extras["relu_type"] = "p.ReLuType.RELU"
            if self.chance(0.3):
                result = self.pick("FP16", "INT8" if dtype == "INT8" else "BF16")
                extras |= {"scale": 0.125} if dtype == "INT8" else {}
        options = f"a_trans={a_trans}, b_trans={b_trans}"
        if extras:
            entries = ", ".join(f"{key!r}: {value}" for key, value in extras.items())
            options += f", extend_params={{{entries}}}"
        if dtype not in (*FP8, "FP4_E2M1") or self.chance(0.4):
            return self.let(f"p.matmul({a}, {b}, p.DT_{result}, {options})"), result
        flips = self.chance(0.3), self.chance(0.3)
        scales = [
            self.load([*[x, k.divided(64)][:: -1 if first else 1], whole(2)], "FP8E8M0", POWERS)
            for x, first in ((m, flips[0]), (n, not flips[1]))
        ]
        options += f", scale_a_trans={flips[0]}, scale_b_trans={flips[1]}"
        text = f"p.scaled_mm({a}, {b}, p.DT_{result}, {', '.join(scales)}, {options})"
        return self.let(text), result

    def product(self):
        """One product, perhaps of batches, which a loop may walk."""
        dtype = self.dtype()
        rank = self.pick(0, 0, 0, 1, 1, 2) if is_among(dtype, (*FLOATS, "INT8")) else 0
        among = {axis: SIZES[axis][:9] if rank else SIZES[axis] for axis in "mkn"}
        m, k, n = (self.span(self.size(among[axis], axis, dtype)) for axis in "mkn")
        batch = [self.span(self.pick(*SIZES["b"][: 5 // rank + 1])) for _ in range(rank)]
        with ExitStack() as loop:
            if batch and self.chance(0.4):
                _, batch[0] = loop.enter_context(self.walking(self.pick(1, 1, 2, 4), 4))
            a = self.operand(self.stretched(batch, 0.1), m, k, dtype)
            b = self.operand(self.stretched(batch, 0.3), k, n, dtype)
            x, kind = self.multiplied(a, b, m, k, n, dtype)
            # Both operands may have had only one element along a batch axis.
            if batch:
                shape = sizes([*batch, m, n])
                x = self.let(f"{x} if {x}.shape == {shape} else p.expand_clone({x}, {shape})")
            self.epilogue(x, [*batch, m, n], kind)

    def linear(self):
        """A few rows by weights that are as large, and as plainly stored, as those of a model."""
        self.is_aligned, dtype = self.chance(0.6), self.pick(*FLOATS, "BF16", "INT8", "INT8")
        is_tiled = self.chance(0.25)
        m = self.span(self.pick(*[1, 1, 1, 1, 2, 3, 4] * (not is_tiled), 1, 5, 9, 16, 20))
        k, n = (
            whole(self.pick(*among) + (0 if self.is_aligned else self.pick(0, 0, 1, 2, 8)))
            for among in [(64, 128, 128, 256, 320, 384, 512), (16, 32, 48, 64, 64, 80, 128, 256)]
        )
        n = self.span(n.size) if self.chance(0.5) else n
        live, flipped = self.length(k.size) if self.chance(0.25) else None, self.chance(0.65)
        axis = int(flipped) ^ self.chance(0.2)
        self.is_in_words = flipped and axis == 1 and live is None and self.chance(0.5)
        with ExitStack() as loop:
            # Several tiles of rows may share the weights, and add their results to the same place.
            rows = loop.enter_context(self.walking(m.size, 7))[1] if is_tiled else m
            a, box = self.load([rows, k._replace(valid=live)], dtype), [n, k] if flipped else [k, n]
            if dtype == "BF16" and self.chance(0.4):
                # Some of these weights are too large for the quick rounding to BF16.
                a, b = self.let(f"{a} * 2.0**-108"), self.quantised(box, "FP32", axis, depth=2)
                b = self.cast(f"{b} * 2.0**108", dtype)
            else:
                b = self.weights(box, dtype, axis)
            a, b = (a, False), (b, flipped)
            adds = is_tiled and self.chance(0.6)
            x, kind = self.multiplied(a, b, rows, k, n, dtype, plain=adds or self.chance(0.7))
            if adds:
                self.added_to_memory(x, [whole(m.size), n], kind)
            else:
                self.pick(self.epilogue, self.store)(x, [rows, n], kind)

    def stretched(self, spans, probability):
        return [whole(1) if self.chance(probability) else span for span in spans]

    def size(self, among, axis, dtype):
        size = self.rng.choice(among)
        if self.is_aligned and axis != "m":
            return -(-size // 16) * 16
        return size + size % 2 * (dtype in FOUR_BITS)

    def tiled(self):
        """Loops over the tiles of m, n and k, in any order."""
        dtype = self.dtype()
        walked = self.rng.sample("mnk", self.pick(1, 2, 2, 3, 3))
        if "k" in walked and self.chance(0.6):
            walked.sort(key="k".__eq__)
        tile = {x: self.size(TILES if x in walked else SIZES[x], x, dtype) for x in "mnk"}
        spans = {axis: self.span(tile[axis]) for axis in "mnk" if axis not in walked}
        most, operands = 7 - len(walked) - (len(walked) > 1), {}

        def fetch(probability):
            """An operand may be read as soon as its position is known, outside further loops."""
            for axes in "mk", "kn":
                if axes not in operands and spans.keys() >= {*axes} and self.chance(probability):
                    operands[axes] = self.operand([], *map(spans.get, axes), dtype)

        def part(*, plain):
            fetch(1)
            a, b = operands["mk"], operands["kn"]
            return self.multiplied(a, b, *map(spans.get, "mkn"), dtype, plain=plain)

        def term(k, kind):
            spans["k"] = k
            return self.group_scaled(*part(plain=self.chance(0.9)), spans, kind)

        exact = self.pick("INT32", "FP32") if dtype == "INT8" else summed_in(dtype)
        # A narrow accumulator rounds at each step, so its loop cannot become one product.
        kind = exact if self.chance(0.9) else "BF16"
        in_variable = walked[-1] == "k" and self.chance(0.85)
        carried = (
            self.zeros([whole(tile["m"]), whole(tile["n"])], kind) if self.chance(0.1) else None
        )
        with ExitStack() as loops:
            for axis in walked[: len(walked) - in_variable]:
                fetch(0.5)
                _, spans[axis] = loops.enter_context(self.walking(tile[axis], most))
            box = [spans["m"], spans["n"]]
            if in_variable:
                self.accumulated(term, self.walking(tile["k"], most, False), box, kind, carried)
            elif "k" in walked:
                self.added_to_memory(term(spans["k"], kind), box, kind)
            elif carried:
                self.line(f"{carried}[:] = {carried} + {self.cast(part(plain=True)[0], kind)}")
                self.epilogue(carried, box, kind)
            else:
                x, kind = part(plain=False)
                self.epilogue(x, box, kind)

    def group_scaled(self, x, dtype, spans, kind):
        """One term of a sum over k, which may have scales of its own for its rows and columns."""
        x = x if dtype == kind else self.cast(x, kind)
        if self.chance(0.1 if dtype == kind else 0.7):
            group = spans["k"].divided(spans["k"].size)
            for each in self.rng.sample(
                [[spans["m"], group], [group, spans["n"]]], self.pick(1, 2)
            ):
                x = self.let(f"{x} * {self.load(each, kind, SCALES)}")
        return x

    def zeros(self, box, dtype):
        valid = listed(span.valid or span.size for span in box)
        return self.let(f"p.full({sizes(box)}, 0, p.DT_{dtype}, valid_shape={valid})")

    def accumulated(self, term, walk, box, dtype, carried):
        """Sums over k in a variable that starts from a value, or is set by the first iteration."""
        sets_first = not carried and self.chance(0.45)
        if sets_first:
            total = self.let(f"p.tensor({sizes(box)}, p.DT_{dtype})")
        elif self.chance(0.8):
            total = carried or self.zeros(box, dtype)
        else:
            total = self.let(f"p.clone({self.load(box, dtype)})")
        stores_last = self.chance(0.4 if sets_first else 0.1)
        with walk as (i, k), ExitStack() as branch:
            x = term(k, dtype)
            if sets_first:
                with self.nested(f"if p.cond(p.is_loop_begin({i})):"):
                    self.line(f"{total}[:] = {x}")
                branch.enter_context(self.nested("else:"))
            update = self.pick(*["{0} + {1}"] * 6, "{1} + {0}", "{1} - {0}", "p.maximum({0}, {1})")
            rebinds = not self.recorded and self.chance(0.3)
            self.line(f"{total}{'' if rebinds else '[:]'} = {update.format(total, x)}")
            branch.close()
            if stores_last:
                if self.chance(0.85):
                    branch.enter_context(self.nested(f"if p.cond(p.is_loop_end({i})):"))
                self.epilogue(total, box, dtype)
        if not stores_last:
            self.epilogue(total, box, dtype)

    def added_to_memory(self, x, box, dtype):
        out, offsets = self.parameter(box, dtype), listed(span.start for span in box)
        out.private, out.written = not self.feeds_back, True
        if out.private and self.chance(0.4):
            self.line(f"p.atomic_add({x}, {offsets}, {out.name})")
            return
        x = self.let(f"{self.view(out, box)} + {x}")
        self.line(
            f"p.assemble({x if out.private else self.wrapped(x, dtype)}, {offsets}, {out.name})"
        )

    def recurrence(self):
        """Each step multiplies the last one's result by weights, which it may also change."""
        self.feeds_back = True
        dtype = self.pick(*FLOATS, "INT8")
        m, n = whole(self.pick(*SIZES["m"])), whole(self.pick(*SIZES["n"][:-2]))
        state, before = self.let(f"p.clone({self.load([m, n], dtype)})"), len(self.params)
        weights = self.operand([], n, n, dtype) if self.chance(0.4) else None
        with self.walking(m.size, 5) as (_, rows):
            weights = weights or self.operand([], n, n, dtype)
            sources = self.overwritable(self.params[before:], 2)
            x, kind = self.multiplied((state, False), weights, m, n, n, dtype)
            self.line(f"{state}[:] = {self.wrapped(x, dtype)}")
            if sources and self.chance(0.5):
                self.store(x, [m, n], kind, self.rng.choice(sources))
            self.store(x, [rows, n], kind)

    def scan(self):
        """Each step updates a state by tiles of columns, which may also read their neighbours."""
        dtype, m = self.pick(*FLOATS), whole(self.pick(1, 1, 2, 5))
        with self.walking(m.size, 5) as (_, rows), self.walking(self.pick(*TILES), 4) as (_, n):
            state = self.parameter([m, n], dtype)
            shift = self.pick(1, n.size) * self.chance(0.25)
            start = f"p.max({n.start} - {shift}, 0)" if shift else n.start
            old = self.view(state, [m, n._replace(start=start)])
            x = self.wrapped(self.let(f"{old} * 3 + {self.load([rows, n], dtype)}"), dtype)
            self.store(x, [m, n], dtype, state)
            self.store(x, [rows, n], dtype)

    def convolution(self):
        rank, dtype = self.pick(1, 1, 2, 2, 3), self.pick(*FLOATS)
        groups = self.pick(1, 1, 2, 3, 8, 17)
        inputs, outputs = (self.pick(1, 1, 2, 3, *[8, 20] * (groups < 8)) for _ in range(2))
        if is_depthwise := self.chance(0.5):
            groups, inputs, outputs = self.pick(4, 5, 8, 17, 32, 40), 1, self.pick(*[1] * 7, 2)
        taps = [self.pick(1, 2, 3, 3, 4 if rank < 3 else 1) for _ in range(rank)]
        strides, dilations = ([self.pick(1, 1, 1, 2, 3) for _ in taps] for _ in range(2))
        paddings = [self.rng.randrange(n) for n in taps for _ in range(2)]
        lengths, steps = [], []
        for axis, (n, stride, dilation) in enumerate(zip(taps, strides, dilations)):
            spare = self.rng.randint(0, (70, 18, 5)[rank - 1])
            lengths.append(self.span(dilation * (n - 1) + 1 + spare))
            steps.append(whole((spare + sum(paddings[2 * axis : 2 * axis + 2])) // stride + 1))
        with ExitStack() as loops:
            batch, filters = self.span(self.pick(1, 1, 2, 3)), whole(groups * outputs)
            channels = whole(groups * inputs)
            if self.chance(0.4):
                _, batch = loops.enter_context(self.walking(batch.size, 3))
            if self.chance(0.3):
                _, filters = loops.enter_context(self.walking(filters.size, 3))
                channels = filters if inputs == outputs and groups > 1 else channels
            elif is_depthwise and outputs == 1:
                channels = filters = self.span(groups)
            if self.chance(0.9 if is_depthwise else 0.2):
                x = self.factor([batch, *lengths, channels], dtype, depth=self.pick(1, 2))
                x = self.let(f"p.permute({x}, {[0, rank + 1, *range(1, rank + 1)]})")
            else:
                x = self.factor([batch, channels, *lengths], dtype, depth=1)
            w = self.factor([filters, whole(inputs), *map(whole, taps)], dtype, depth=1)
            extras = [f"'bias_tensor': {self.load([filters], dtype)}"] if self.chance(0.4) else []
            extras += ["'relu_type': p.ReLuType.RELU"] * self.chance(0.2)
            y = self.let(
                f"p.conv({x}, {w}, p.DT_{dtype}, {strides}, {paddings}, {dilations}, "
                f"groups={groups}, extend_params={{{', '.join(extras)}}})"
            )
            if self.chance(0.6 if is_depthwise else 0.1):
                y = self.let(f"p.permute({y}, {[0, *range(2, rank + 2), 1]})")
                self.epilogue(y, [batch, *steps, filters], dtype)
            else:
                self.epilogue(y, [batch, filters, *steps], dtype)

    # Results

    def wrapped(self, x, dtype):
        """Brings a value back among the small numbers. Clipping would hide most errors."""
        return self.let(f"p.cast(p.bitwise_and(p.cast({x}, p.DT_INT32), 15) - 8, p.DT_{dtype})")

    def epilogue(self, x, box, dtype):
        for _ in range(self.pick(0, 0, 1, 1, 2, 3) if dtype != "INT8" else 0):
            if self.chance(0.1):
                self.store(x, box, dtype)  # The value then has a second use.
            steps = [self.combined] * 4 + [self.activated, self.activated, self.rounded]
            steps += [self.reduced, self.turned, self.padded]
            steps += [self.multiplied_again] * (len(box) == 2)
            x, box, dtype = self.rng.choice(steps)(x, box, dtype)
        sources = self.overwritable(self.params, len(box)) if self.feeds_back else []
        self.store(
            x, box, dtype, self.rng.choice(sources) if sources and self.chance(0.5) else None
        )

    def combined(self, x, box, dtype):
        """With a bias, a residual, or scales."""
        op = self.pick("+", "+", "-", "*")
        other = self.load(self.stretched(box, 0.4), dtype, SCALES if op == "*" else NUMBERS)
        return self.let(f" {op} ".join([x, other][:: self.pick(1, -1)])), box, dtype

    def activated(self, x, box, dtype):
        form = self.pick(
            "p.relu({})", "p.abs({})", "{} + 3", "p.clip({}, -90, 90)", "p.triu({}, 1)"
        )
        return self.let(form.format(x)), box, dtype

    def rounded(self, x, box, dtype):
        dtype = self.pick("FP32", "BF16")
        return self.cast(x, dtype), box, dtype

    def reduced(self, x, box, dtype):
        axis, op = len(box) - self.pick(1, 1, 1, 2), self.pick("sum", "amax")
        # The sum of many large results would not be exact.
        terms = self.wrapped(x, dtype) if op == "sum" and box[axis].size > 16 else x
        total = self.let(f"p.{op}({terms}, {axis}, True)")
        if self.chance(0.5):
            return self.let(f"{x} - {total}"), box, dtype
        return total, spliced(box, axis, box[axis].divided(box[axis].size)), dtype

    def turned(self, x, box, dtype):
        text = f"p.transpose({x}, {len(box) - 2}, {len(box) - 1})"
        return self.let(text), [*box[:-2], box[-1], box[-2]], dtype

    def padded(self, x, box, dtype):
        """The zeros outside the valid box become part of the result."""
        view = f"p.view({x}, {sizes(box)}, {[0] * len(box)}, valid_shape={sizes(box)})"
        return self.let(f"{view} + 1"), [span._replace(valid=None) for span in box], dtype

    def multiplied_again(self, x, box, dtype):
        (m, k), n, dtype = box, whole(self.pick(*SIZES["n"][:-2])), self.pick(*FLOATS)
        a, b = (self.wrapped(x, dtype), False), self.operand([], k, n, dtype)
        return self.multiplied(a, b, m, k, n, dtype, plain=True)[0], [m, n], summed_in(dtype)

    def overwritable(self, params, rank):
        """The parameters that may hold any small number."""
        found = (x for x in params if x.values == NUMBERS or x.dtype in FOUR_BITS)
        return [x for x in found if len(x.shape) == rank and not x.private]

    def store(self, x, box, dtype, out=None):
        if out is None:
            kind = self.pick(*FOUR_BITS) if self.chance(0.08) else dtype
            if self.chance(0.5 if kind in FOUR_BITS else 0.05):
                last = box[-1]
                box = [*box[:-1], Span(last.total + 1, last.size, f"{last.start} + 1")]
            out = self.parameter(box, kind)
            out.private = not self.feeds_back
        out.written = True
        if out.dtype in FOUR_BITS:
            out.private = True
            if box[-1].size % 2:  # A cast to FP4 needs whole bytes.
                shape = [*sizes(box[:-1]), box[-1].size + 1]
                x = self.let(f"p.view({x}, {shape}, {[0] * len(box)})")
        if self.feeds_back or out.dtype != dtype:
            x = self.wrapped(x, out.dtype)
        self.line(f"p.assemble({x}, {listed(span.start for span in box)}, {out.name})")
