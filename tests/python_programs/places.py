"""Where a program keeps its values: names, containers, objects and the process's own state.

In these templates `@` stands for the container, and `?` for a value that is stored.
"""

import re
from dataclasses import dataclass, replace
from enum import IntEnum


class Level(IntEnum):
    """Where a name is bound. A function sees its own level and the lower ones."""

    MODULE = 0
    MAIN = 1
    KERNEL = 2
    HELPER = 3


@dataclass(frozen=True)
class Slot:
    """The ways to reach one value of a container. `target` may stand on the left of `=`."""

    target: str | None
    other_reads: tuple[str, ...] = ()
    other_writes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Place:
    """A slot of the container `owner`, or a bare name. It holds an "int" or a "tile"."""

    holds: str
    owner: str
    slot: Slot
    level: Level
    writable: bool = True

    @property
    def target(self):
        return self.slot.target and self.slot.target.replace("@", self.owner)

    @property
    def has_container(self):
        """Whether `owner` is an object that can be given another name."""
        return self.slot is not NAME and not re.search('"@"|@_', "".join(self.slot.other_reads))

    def read(self, random):
        return self._spell(random, self.slot.target, self.slot.other_reads)

    def write(self, random, value):
        usual = self.slot.target and f"{self.slot.target} = ?"
        # Code without source counts as reading all that it is given, so only a variable may be.
        others = [x for x in self.slot.other_writes if self.holds != "other" or "eval(" not in x]
        return self._spell(random, usual, others).replace("?", value)

    def through(self, alias, level):
        """The same place, reached through another name for its container."""
        return replace(self, owner=alias, level=level)

    def _spell(self, random, usual, others):
        is_usual = usual and (not others or random.random() < 0.7)
        return (usual if is_usual else random.choice(others)).replace("@", self.owner)


def _item(index, reads=(), writes=()):
    reads = f"operator.getitem(@, {index})", *reads
    writes = f"store(@, {index}, ?)", f"operator.setitem(@, {index}, ?)", *writes
    return Slot(f"@[{index}]", reads, writes)


def _index(index):
    copies = "[*@]", "tuple(@)", "@.copy()", "(lambda *items: items)(*@)"
    return _item(index, [f"{copy}[{index}]" for copy in copies], [f"@.__setitem__({index}, ?)"])


def _key(key):
    reads = f'@.get("{key}")', f'@.setdefault("{key}", 0)', f'dict(@)["{key}"]', f'{{**@}}["{key}"]'
    without_source = f"""eval("lambda d, v: d.update({key}=v)")(@, ?)"""
    writes = f"@.update({key}=?)", f'@.update({{"{key}": ?}})', without_source
    return _item(f'"{key}"', reads, writes)


def _attribute(name, reads=(), writes=()):
    reads = f'getattr(@, "{name}")', f'operator.attrgetter("{name}")(@)', *reads
    return Slot(f"@.{name}", reads, (f'setattr(@, "{name}", ?)', *writes))


NAME = Slot("@")
_INDICES, _LAST_TWO = (_index(0), _index(1)), (_index(-2), _index(-1))
_KEYS, _ATTRIBUTES = (_key("a"), _key("b")), (_attribute("a"), _attribute("b"))
_BY_SLICES = _item(0, ["@[:1][0]", "next(iter(@))"], ["@[:1] = [?]"]), _index(1)
_BY_VIEWS = _key("a"), _item('"b"', ["[*@.values()][1]", "[v for _, v in @.items()][1]"])
_IN_VARS = _attribute("a", ['vars(@)["a"]'], ['@.__dict__["a"] = ?']), _attribute("b")
_BY_COPIES = _attribute("a", ["copy.copy(@).a"]), _attribute("b", ["dataclasses.replace(@).b"])
_BY_METHODS = Slot(None, ("@.get()",), ("@.put(?)",)), _attribute("b")

# Each entry gives an expression that makes a container of two values, and their slots.
CONTAINERS = {
    "list": ("[{}, {}]", _BY_SLICES),
    "dict": ('{{"a": {}, "b": {}}}', _BY_VIEWS),
    "deque": ("collections.deque([{}, {}])", _INDICES),
    "defaultdict": ("collections.defaultdict(int, a={}, b={})", _KEYS),
    "ordered dict": ("collections.OrderedDict(a={}, b={})", _KEYS),
    "library dict": ("collections.UserDict(a={}, b={})", _KEYS),
    "library list": ("collections.UserList([{}, {}])", _INDICES),
    "object": ("Plain({}, {})", _IN_VARS),
    "slots": ("Slotted({}, {})", _ATTRIBUTES),
    "dataclass": ("Record({}, {})", _BY_COPIES),
    "namespace": ("types.SimpleNamespace(a={}, b={})", _IN_VARS),
    "property": ("WithProperty({}, {})", _ATTRIBUTES),
    "methods": ("WithMethods({}, {})", _BY_METHODS),
    "item methods": ("WithItems({}, {})", (_item(0), _item(1))),
    "class attribute": ("new_class({}, {})", (_attribute("a", ["@().a"]), _attribute("b"))),
    "module attribute": ("new_module({}, {})", _ATTRIBUTES),
    "closure": ("new_closure({}, {})", _BY_METHODS),
}
LARGE_CONTAINERS = {
    "list of 1,100": ("[0] * 1100 + [{}, {}]", _LAST_TWO),
    "list of 4,200": ("[0] * 4200 + [{}, {}]", _LAST_TWO),
    "dict of 4,200": ('dict.fromkeys(range(4200), 0) | {{"a": {}, "b": {}}}', _KEYS),
    "300 objects": ("[Plain(0, 0) for _ in range(300)] + [{}, {}]", _LAST_TWO),
}
# A tuple can only hold other containers, since its own slots cannot be written.
OUTER_CONTAINERS = CONTAINERS | {"tuple": ("({}, {})", _INDICES)}


def _setting(definition, reads, writes):
    return definition, Slot(None, tuple(reads), tuple(writes))


# A kernel only reads these integers, and its caller changes them. `@` is a fresh name.
SETTINGS = {
    "NumPy array": _setting(
        "@ = np.zeros(4, int)", ["int(@[2])", "int(@.sum())", "@.tolist()[2]"], ["@[2] = ?"]
    ),
    "large NumPy array": _setting(
        "@ = np.zeros((3, 2000), int)", ["int(@[2, 1500])", "int(np.max(@))"], ["@[2, 1500] = ?"]
    ),
    "torch tensor": _setting(
        "@ = torch.zeros(2, dtype=torch.int64)", ["@[1].item()", "int(@.sum())"], ["@[1] = ?"]
    ),
    "environment": _setting(
        'os.environ["@"] = "1"',
        ['int(os.environ["@"])', 'int(os.getenv("@"))', 'int(os.environ.get("@", "0"))'],
        ['os.environ["@"] = "?"'],
    ),
    "new environment variable": _setting(
        'os.environ.pop("@", None)',
        ['int(os.getenv("@", "9"))', 'int("@" in os.environ)'],
        ['os.environ["@"] = "?"', 'os.environ.pop("@", None)'],
    ),
    "context variable": _setting(
        '@ = contextvars.ContextVar("@", default=1)', ["@.get()"], ["@.set(?)"]
    ),
    "cached function": _setting(
        "@ = [1]; @_cached = functools.cache(lambda: @[0]); @_cached()",
        ["@_cached()"],
        ["@[0] = ?; @_cached.cache_clear(); @_cached()", "@[0] = ?"],
    ),
    "cached object": _setting("@ = functools.cache(lambda: Plain(1, 2))", ["@().a"], ["@().a = ?"]),
    "function": _setting(
        "@ = Plain(lambda k=1: k, 0)",
        ["@.a()"],
        ["@.a = lambda k=0: k + ?", "@.a.__defaults__ = (?,)"],
    ),
    "whole list": _setting(
        "@ = [1] * 3",
        ["len(@)", "sum(@)", "max(@)", "sorted(@)[-1]", "sum(k for k in @)", "[*@][-1]"],
        ["@.append(?)", "@[-1] = ?"],
    ),
    "whole large list": _setting(
        "@ = [0] * 4200", ["sum(@)", "max(@)", "@.count(0)", "@[4000:][150]"], ["@[4150] = ?"]
    ),
    "whole dict": _setting(
        "@ = {0: 1}",
        ["len(@)", "sum(@.values())", "@.get(3, 0)", "int(3 in @)", "max(@)"],
        ["@[3] = ?", "@[?] = 2", "@.pop(3, None)"],
    ),
    "set": _setting("@ = {1}", ["len(@)", "int(3 in @)", "max(@)"], ["@.add(?)", "@.add(3)"]),
    "text": _setting("@ = Record(1, 2)", ["len(str(@))", 'len(f"{@.a}")'], ['@.a = "a" * ?']),
    "new attribute": _setting(
        "@ = Plain(1, 2)", ['getattr(@, "c", 0)', 'int(hasattr(@, "c"))'], ["@.c = ?"]
    ),
    "type of a number": _setting("@ = [1]", ["len(repr(@[0]))"], ["@[0] = 1.0", "@[0] = True"]),
    "order of a dict": _setting("@ = {1: 0, 2: 0}", ["next(iter(@))"], ["@[1] = @.pop(1)"]),
    "replaced object": _setting("@ = [Plain(1, 2)]", ["@[0].a"], ["@[0] = Slotted(?, 2)"]),
    "inherited attribute": _setting("@ = new_class(1, 2)()", ["@.a"], ["@.a = ?", "type(@).a = ?"]),
    "replaced method": _setting(
        "@ = new_class(lambda self: 1, 2)()", ["@.a()"], ["type(@).a = lambda self: ?"]
    ),
    "library object": _setting(
        "@ = collections.ChainMap({}, {0: 1})",
        ["@[0]", "@.get(0)"],
        ["@[0] = ?", "@.maps[1][0] = ?"],
    ),
    "torch module": _setting(
        "@ = torch.nn.Identity()", ["int(@.training)"], ["@.train(not @.training)"]
    ),
    "float": _setting("@ = Plain(0.5, 2)", ["int(@.a * 2)"], ["@.a = ? / 2"]),
}
