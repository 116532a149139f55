"""Writes the expressions, statements and blocks of a function, over the places that it can see."""

import re
from contextlib import contextmanager
from dataclasses import dataclass, field

from python_programs import grammar
from python_programs.places import CONTAINERS, LARGE_CONTAINERS, NAME, Level, Place

# This marks a line that others need, such as a first value. The shrinker keeps it while they stay.
NEEDED = "  # needed"


@dataclass
class Function:
    """A function that is being written, with the places that it can see."""

    level: Level
    places: list[Place] = field(default_factory=list)
    declarations: set[str] = field(default_factory=set)
    indices: list[str] = field(default_factory=list)

    def declare(self, place):
        if place.slot is NAME and place.level < self.level:
            keyword = "global" if place.level is Level.MODULE else "nonlocal"
            self.declarations.add(f"{keyword} {place.owner}{NEEDED}")

    def define(self, header, body):
        return [header, *indent([*sorted(self.declarations), *body])]


def indent(lines):
    return [f"    {line}" for line in lines]


class StatementWriter:
    """It draws from the features in `enabled`, and notes in `used` those that it has written."""

    def __init__(self, random, enabled, recording):
        self.random, self.enabled, self.recording = random, enabled, recording
        self.used = set()
        self.function = Function(Level.KERNEL)
        self.helpers = []  # Each is the template of a call, and the level from which it is visible.
        self.names = self.nesting = self.branches = 0
        self.statements, self.statements_left = grammar.STATEMENTS, random.randint(3, 10)
        self.longest_block = 3

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, options):
        return self.random.choice(options)

    def fresh(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def uses(self, feature, probability):
        """Decides whether to use a feature at this point, and counts it if so."""
        if chosen := feature in self.enabled and self.chance(probability):
            self.used.add(feature)
        return chosen

    def choose(self, table):
        """One of the templates of a table whose features are enabled."""
        options = [(name, text) for name in table if name in self.enabled for text in table[name]]
        feature, template = self.pick(options)
        self.used.add(feature)
        return template

    def fill(self, template):
        self.nesting += 1
        text = re.sub(r"\$(\w+)", lambda hole: getattr(self, f"hole_{hole[1]}")(), template)
        self.nesting -= 1
        return text

    # Expressions and simple statements

    def place(self, holds, writable=False):
        places = self.function.places
        return self.pick([p for p in places if p.holds == holds and p.writable >= writable])

    def target(self, holds, suits=lambda place: place.target):
        places = self.function.places
        place = self.pick([p for p in places if p.holds == holds and p.writable and suits(p)])
        self.function.declare(place)
        return place.target

    def assign(self, place, value):
        self.function.declare(place)
        return place.write(self.random, value)

    def helper_call(self):
        return self.fill(self.pick(self.helpers)[0])

    def hole_digit(self):
        return str(self.random.randint(1, 9))

    def hole_data(self):
        return f"n[{self.random.randrange(6)}]"

    def hole_atom(self):
        if self.chance(0.7):
            return self.place("int").read(self.random)
        return self.fill(self.pick(["$digit", "$data"]))

    def hole_int(self):
        if self.nesting > 2 or self.chance(0.5):
            return self.hole_atom()
        if self.helpers and self.chance(0.25):
            return f"{self.helper_call()}[0]"
        return self.fill(self.choose(grammar.INTEGERS))

    def hole_test(self):
        if self.function.indices and self.uses("loop begin and end", 0.25):
            return (
                f"pypto.is_loop_{self.pick(['begin', 'end'])}({self.pick(self.function.indices)})"
            )
        return self.fill("$data > 1" if self.nesting > 2 else self.choose(grammar.TESTS))

    def hole_count(self):
        count = self.pick(grammar.COUNTS)
        self.used.add(f"trips: {count if count.isdigit() else 'from data'}")
        return self.fill(count)

    def hole_held(self):
        return self.place("tile").read(self.random)

    def hole_new(self):
        return self.fill(self.choose(grammar.NEW_TILES))

    def hole_tile(self):
        if self.nesting <= 2 and self.helpers and self.chance(0.15):
            return f"{self.helper_call()}[1]"
        return self.fill("$held + 1" if self.nesting > 2 else self.choose(grammar.TILES))

    def hole_name(self):
        return self.target("int", lambda place: place.slot is NAME)

    def hole_int_target(self):
        return self.target("int")

    def hole_tile_target(self):
        return self.target("tile")

    def hole_assign_int(self):
        place = self.place("int", writable=True)
        if self.chance(0.5):
            return self.assign(place, f"({place.read(self.random)} + {self.hole_int()}) % 97")
        return self.assign(place, self.hole_int())

    def hole_assign_tile(self):
        place = self.place("tile", writable=True)
        if self.chance(0.4):
            return self.assign(place, f"{place.read(self.random)} + {self.hole_held()}")
        return self.assign(place, self.hole_tile())

    def hole_swap_ints(self):
        return "{0}, {1} = {1}, {0}".format(self.target("int"), self.target("int"))

    def hole_swap_tiles(self):
        return "{0}, {1} = {1}, {0}".format(self.target("tile"), self.target("tile"))

    # Blocks

    def block(self, depth, planted=()):
        """A few statements, with the lines `planted` somewhere among them or inside one."""
        with self.scope():
            head, parts = self.inner_state(), []
            own = self.function.places[-1:] if head else []
            for _ in range(self.random.randint(1, self.longest_block)):
                if not parts or self.statements_left > 0:
                    parts.append(self.statement(depth))
            if planted:
                deeper = depth < 3 and self.chance(0.25)
                lines = self.construct(depth, planted) if deeper else planted
                parts.insert(self.random.randint(0, len(parts)), lines)
        return [*head, *(line for part in parts for line in part), *map(self.see, own)]

    def inner_state(self):
        """Sometimes opens a block with a new container, or with a new name for an old one."""
        old, level = self.pick(self.function.places), self.function.level
        if old.has_container and self.uses("container alias", 0.3):
            place, value = old.through(self.fresh("alias"), level), old.owner
        elif self.uses("inner container", 0.3):
            template, slots = self.container(CONTAINERS)
            place = Place(old.holds, self.fresh("inner"), slots[0], level)
            value = template.format(old.read(self.random), "0")
        else:
            return []
        self.function.places += [place] * 3  # The block is short, and should use it.
        return [f"{place.owner} = {value}{NEEDED}"]

    def container(self, table):
        table = LARGE_CONTAINERS if self.chance(0.06) else table
        self.used.add(kind := self.pick([*table]))
        return table[kind]

    def see(self, place):
        return f"{'see' if place.holds == 'int' else 'see_tile'}(log, {place.read(self.random)})"

    def statement(self, depth):
        if depth < 3 and self.statements_left > 0 and self.chance([0.75, 0.35, 0.2][depth]):
            return self.construct(depth)
        self.statements_left -= 1
        if self.helpers and self.chance(0.2):
            return [self.helper_call()]
        if self.uses("late name", 0.06):
            # Elsewhere the statements are put in another order afterwards.
            return self.late_name(stays=depth > 0 and "tangle" in self.used)
        if self.uses("private change", 0.06):
            return self.private_change()
        return [self.fill(self.choose(self.statements))]

    def construct(self, depth, planted=()):
        self.used.add(f"depth {depth + 1}")
        # The recording form branches only in loops, and runs a body once for each of its paths.
        can_branch = not self.recording or (depth > 0 and self.branches < 4)
        if can_branch and self.uses("branch", 0.45):
            return self.branch(depth, planted)
        return self.loop(self.choose(grammar.LOOPS), depth, planted)

    def branch(self, depth, planted):
        lines = []
        for keyword in self.pick([["if"]] * 3 + [["if", "else"]] * 2 + [["if", "elif", "else"]]):
            test = ""
            if keyword != "else":
                self.branches += 1
                test = self.fill(" pypto.cond($test)" if self.recording else " $test")
            lines += [f"{keyword}{test}:", *indent(self.block(depth + 1, planted))]
            planted = ()
        return lines

    def loop(self, header, depth, planted=()):
        names = {key: self.fresh(key) for key in "ikt" if f"{{{key}}}" in header}
        first_line = self.fill(header.format(**names))
        with self.scope():
            for key, name in names.items():
                self.add_name("tile" if key == "t" else "int", name, writable=key != "i")
            if header.startswith("for {i} in pypto.loop("):
                self.function.indices.append(names["i"])
            return [first_line, *indent(self.block(depth + 1, planted))]

    @contextmanager
    def scope(self):
        """Forgets the names that are bound inside, since they may be unbound afterwards."""
        places, indices = [*self.function.places], [*self.function.indices]
        yield
        self.function.places, self.function.indices = places, indices

    def add_name(self, holds, name, writable=True):
        self.function.places.append(Place(holds, name, NAME, self.function.level, writable))

    def late_name(self, stays):
        """Binds a name for the first time inside a construct, and reads it afterwards."""
        holds, see = self.pick([("int", "see"), ("tile", "see_tile")])
        bind = f"    @ = ${holds}{NEEDED}"
        forms = [["if $test:", bind, "else:", bind], ["for _ in pypto.loop($data + 1):", bind]]
        if holds == "int":
            forms.append(["for @ in pypto.loop($data + 1):", "    $assign_int"])
        name = self.fresh("late")
        lines = [self.fill(x).replace("@", name) for x in [*self.pick(forms), f"{see}(log, @)"]]
        if stays:
            self.add_name(holds, name)
        return lines

    def change(self, place, templates):
        """A statement that changes what `place` holds, from one of the templates of an `Other`."""
        text = self.fill(self.pick(templates)).replace("@", place.read(self.random))
        return self.assign(place, text[2:]) if text.startswith("= ") else text

    def private_change(self):
        """Changes and reads any kind of value, with at most a loop of one trip in between."""
        other = self.pick([*grammar.OTHERS.values()])
        place = Place("other", self.fresh("own"), NAME, self.function.level)
        lines = [self.change(place, other.changes + other.updates)]
        if self.chance(0.5):
            lines = ["for _ in pypto.loop(1):", *indent(lines)]
        read = self.pick(other.reads).replace("@", place.owner)
        return [f"{place.owner} = {other.first}{NEEDED}", *lines, f"see(log, {read})"]
