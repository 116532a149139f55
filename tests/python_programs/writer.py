"""Writes the program of a seed.

A program defines `main`, a generator that makes a kernel, calls it several times with other data
and outside state, and yields what each call logged. Each program draws only some of the features,
so that it uses those often and no fault can hide all the others.
"""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from random import Random

from python_programs import grammar
from python_programs.places import (
    CONTAINERS,
    NAME,
    OUTER_CONTAINERS,
    SETTINGS,
    Level,
    Place,
    Slot,
)
from python_programs.statements import NEEDED, Function, StatementWriter, indent

_ALWAYS = {"arithmetic", "read", "assignment", "loop", "branch"}
_OPTIONAL = {
    *(*grammar.INTEGERS, *grammar.TESTS, *grammar.NEW_TILES, *grammar.TILES),
    *(*grammar.STATEMENTS, *grammar.LOOPS),
    *("loop begin and end", "container alias", "helper", "Python generator", "late name"),
    *("private change", "harmless change", "harmless counter", "setting", "inner container"),
} - _ALWAYS
REFUSABLE = {
    *grammar.REFUSABLE_LOOPS,
    *grammar.REFUSABLE_STATEMENTS,
    *(f"changed {name}" for name in grammar.OTHERS),
    *("generator of a loop", "state left for the next call"),
}
FEATURES = sorted({*_OPTIONAL, *REFUSABLE, "recording form", "tangle"})


@dataclass(frozen=True)
class Program:
    """`excuse` names the one thing in the text for which it may be refused, if there is any."""

    text: str
    excuse: str | None = None
    features: frozenset[str] = frozenset()


def is_call(line):
    return line.lstrip().startswith("yield call(")


def generate(seed, without=()):
    return Writer(seed, without).program()


class Writer(StatementWriter):
    """It adds the state, the functions and the calls round the kernel's statements."""

    def __init__(self, seed, without):
        random = Random(seed)
        enabled = _ALWAYS | {name for name in sorted(_OPTIONAL) if random.random() < 0.45}
        recording = random.random() < 0.05 and "recording form" not in without
        if recording:
            enabled &= grammar.RECORDING_FEATURES
        if is_tangle := not recording and random.random() < 0.2 and "tangle" not in without:
            enabled = _ALWAYS | {*grammar.TANGLED_STATEMENTS, "late name"}
        super().__init__(random, enabled - set(without), recording)
        if is_tangle:
            self.used.add("tangle")
            self.statements, self.statements_left = grammar.TANGLED_STATEMENTS, 16
            self.longest_block = 6
        self.used.add("recording form" if recording else "jit form")
        excuses = [*sorted(REFUSABLE), *["generator of a loop"] * 5]
        excuses = [name for name in excuses if name not in without and not (recording or is_tangle)]
        self.excuse = self.pick(excuses) if excuses and self.chance(0.25) else None
        self.main, self.kernel = Function(Level.MAIN), self.function
        # These are the lines that open the module, `main` and the kernel.
        self.heads = {Level.MODULE: [], Level.MAIN: [], Level.KERNEL: []}
        self.argument = ""
        self.settings = []  # The caller may change these places between calls.
        self.resets = []  # The caller gives these places a value before each call.

    # State

    def holder(self, level, kinds, values):
        """Defines a name or a container at `level`, and returns a place for each of `kinds`."""
        name = self.fresh(["G", "cell", "v"][level])
        self.used.add(["global", "closure cell", "local"][level])
        if level is Level.MAIN and not self.argument and self.chance(0.4):
            self.used.add("non-tensor argument")
            self.argument = name = self.fresh("arg")
        if len(kinds) == 1 and self.chance(0.6):
            text, owner, slots = values[0], name, [NAME]
        else:
            template, slots = self.container(CONTAINERS)
            text, owner = template.format(*values, "0"), "@"
            while self.chance(0.3):
                self.used.add("nested container")
                template, (outer, _) = self.container(OUTER_CONTAINERS)
                path = outer.target or outer.other_reads[0]
                text, owner = template.format(text, "0"), owner.replace("@", path)
            owner = owner.replace("@", name)
        self.heads[level].append(f"{name} = {text}{NEEDED}")
        if name == self.argument and slots == [NAME]:
            level = Level.KERNEL  # A parameter is one of the kernel's own names.
        return [Place(holds, owner, slot, level) for holds, slot in zip(kinds, slots)]

    def level(self):
        if self.recording:
            return Level.KERNEL
        return self.pick([Level.MODULE, Level.MAIN, Level.KERNEL, Level.KERNEL])

    def add_state(self):
        """Adds a holder of integers and tiles, none of which keeps a value from an earlier call."""
        level = self.level()
        kinds = [self.pick(["int", "tile"]) for _ in range(self.random.randint(1, 2))]
        firsts = [self.fill("$new" if holds == "tile" else "$digit") for holds in kinds]
        outside = ["None" if holds == "tile" else first for holds, first in zip(kinds, firsts)]
        places = self.holder(level, kinds, firsts if level is Level.KERNEL else outside)
        for place, first in zip(places, firsts):
            if level is Level.KERNEL:
                pass
            elif place.holds == "tile" or self.chance(0.3):
                self.heads[Level.KERNEL].append(self.assign(place, first) + NEEDED)
            elif self.chance(0.5):
                self.resets.append(place)
            else:
                place = replace(place, writable=False)
                self.settings.append(place)
            self.kernel.places.append(place)
            if place.has_container and self.uses("container alias", 0.5):
                alias = self.fresh("alias")
                self.heads[Level.KERNEL].append(f"{alias} = {place.owner}{NEEDED}")
                self.kernel.places.append(place.through(alias, Level.KERNEL))

    def add_setting(self):
        kind, level = self.pick([*SETTINGS]), self.pick([Level.MODULE, Level.MAIN])
        self.used.add(f"setting: {kind}")
        definition, slot = SETTINGS[kind]
        place = Place("int", self.fresh("SETTING"), slot, level, writable=False)
        self.heads[level].append(definition.replace("@", place.owner) + NEEDED)
        self.kernel.places.append(place)
        self.settings.append(place)

    def outside_counter(self):
        """An integer that outlives the call, and a construct that adds to it."""
        (place,) = self.holder(self.pick([Level.MODULE, Level.MAIN]), ["int"], ["0"])
        # What an earlier call has left there is no variable, so code without source cannot have it.
        count = self.assign(replace(place, holds="other"), f"{place.read(self.random)} + 1")
        return place, self.construct(0, [count])

    def harmless_change(self):
        """A construct that changes a value which is not read again, or is first replaced."""
        other = self.pick([o for o in grammar.OTHERS.values() if o.changes and "x[" not in o.first])
        (place,) = self.holder(self.level(), ["other"], [other.first])
        lines = self.construct(0, [self.change(place, other.changes)])
        if self.chance(0.3):
            read = self.pick(other.reads).replace("@", place.read(self.random))
            lines.append(f"{self.assign(place, other.first)}; see(log, {read})")
        return lines

    # Functions

    @contextmanager
    def inside(self, level):
        """Turns to the body of a new function that is defined at `level`."""
        visible = [place for place in self.kernel.places if place.level <= level]
        helpers, left = self.helpers, self.statements_left
        self.helpers = [helper for helper in helpers if helper[1] <= level]
        self.function, self.statements_left = Function(Level.HELPER, visible), 2
        self.add_name("int", "offset")
        self.add_name("tile", "given")
        yield self.function
        self.function, self.helpers, self.statements_left = self.kernel, helpers, left

    def add_helper(self):
        """Defines a function or a method, which gets an integer, a tile and perhaps a container."""
        level, name = self.pick([Level.MODULE, Level.KERNEL]), self.fresh("helper")
        passed = self.pick(self.kernel.places)
        parameters, arguments = "x, n, log, offset, given", "x, n, log, $atom, $held"
        with self.inside(level) as function:
            if passed.has_container:
                parameters, arguments = f"{parameters}, box", f"{arguments}, {passed.owner}"
                function.places.append(passed.through("box", Level.HELPER))
            body = [*self.block(1), self.fill(f"return $atom, $held{NEEDED}")]
        if level is Level.MODULE and self.chance(0.4):
            self.used.add("method")
            method = function.define(f"def run(self, {parameters}):", body)
            lines, name = [f"class {name}:", *indent(method)], f"{name}().run"
        else:
            lines = function.define(f"def {name}({parameters}):", body)
            name = self.pick([name, name, f"wrapped({name})", f"functools.partial({name})"])
        self.heads[level] += lines
        self.helpers.append((f"{name}({arguments})", max(level, passed.level)))

    def generator_loop(self, at_run_time):
        """Defines a generator of integers and tiles, and returns a loop over it."""
        level, name = self.pick([Level.MODULE, Level.KERNEL]), self.fresh("tiles")
        with self.inside(level) as function:
            step = [self.fill("yield $atom, $tile")]
            body = self.construct(1, step) if at_run_time else [*step, *self.block(1), *step]
        self.heads[level] += function.define(f"def {name}(x, n, log, offset, given):", body)
        source = f"{name}(x, n, log, $atom, $held)"
        consumers = ["@", "@", "list(@)", "itertools.islice(@, 1)", "(item for item in @)"]
        source = self.pick(consumers).replace("@", source)
        headers = [
            f"for {{k}}, {{t}} in {source}:",
            f"for {{i}}, ({{k}}, {{t}}) in enumerate({source}):",
        ]
        return self.loop(self.pick(headers), 1)

    # The whole program

    def refusable(self):
        """The lines that give the program its excuse."""
        if self.excuse in grammar.REFUSABLE_LOOPS:
            return self.loop(self.pick(grammar.REFUSABLE_LOOPS[self.excuse]), 1)
        if self.excuse in grammar.REFUSABLE_STATEMENTS:
            template = self.pick(grammar.REFUSABLE_STATEMENTS[self.excuse])
            return self.fill(template).replace("@", self.fresh("own")).split("\n")
        if self.excuse == "generator of a loop":
            return self.generator_loop(at_run_time=True)
        if self.excuse == "state left for the next call":
            place, lines = self.outside_counter()
            return [*lines, self.see(place)]
        other = grammar.OTHERS[self.excuse.removeprefix("changed ")]
        (place,) = self.holder(self.level(), ["other"], ["None"])
        self.heads[Level.KERNEL].append(self.assign(place, other.first) + NEEDED)
        reads = Slot(None, tuple(other.reads))
        self.kernel.places.append(Place("int", place.read(self.random), reads, place.level, False))
        return self.construct(0, [self.change(place, other.changes + other.updates)])

    def kernel_body(self):
        self.heads[Level.KERNEL] += [f"count = 0{NEEDED}", f"acc = x[0:3, :]{NEEDED}"]
        self.add_name("int", "count")
        self.add_name("tile", "acc")
        for _ in range(self.random.randint(1, 3)):
            self.add_state()
        while self.uses("setting", 0.55):
            self.add_setting()
        while len(self.helpers) < 2 and self.uses("helper", 0.5):
            self.add_helper()
        parts = []
        if self.excuse:
            lines = self.refusable()
            parts.append(self.construct(0, lines) if self.chance(0.2) else lines)
        if self.uses("harmless change", 0.4):
            parts.append(self.harmless_change())
        if self.uses("harmless counter", 0.2):
            parts.append(self.outside_counter()[1])
        if self.uses("Python generator", 0.2):
            parts.append(self.generator_loop(at_run_time=False))
        while self.statements_left > 0:
            parts.append(self.statement(0))
        self.random.shuffle(parts)
        reads = [self.see(place) for place in self.kernel.places if self.chance(0.85)]
        return [*self.heads[Level.KERNEL], *(line for part in parts for line in part), *reads]

    def calls(self, arguments):
        self.function, lines = self.main, []
        resets = [self.assign(place, self.hole_digit()) + NEEDED for place in self.resets]
        for call in range(self.random.randint(2, 4)):
            changeable = self.settings + self.resets
            lines += resets
            if call and changeable and self.chance(0.6):
                self.used.add("state changed between calls")
                lines.append(self.assign(self.pick(changeable), self.hole_digit()))
            elif call:
                self.used.add("state unchanged between calls")
            numbers = [self.random.randrange(5) for _ in range(6)]
            lines.append(f"yield call(kernel, {numbers}{arguments})")
        return lines

    def program(self):
        body = self.kernel_body()
        argument = f", {self.argument}" if self.argument else ""
        tensors = ", ".join(f"{name}: pypto.Tensor()" for name in ("x", "n", "log"))
        kernel = self.kernel.define(f"def kernel({tensors}{argument}):", body)
        decorator = ("@recorded" if self.recording else "@pypto.jit") + NEEDED
        main = [*self.heads[Level.MAIN], decorator, *kernel, *self.calls(argument)]
        lines = [*self.heads[Level.MODULE], *self.main.define("def main():", main)]
        return Program("\n".join(lines) + "\n", self.excuse, frozenset(self.used))
