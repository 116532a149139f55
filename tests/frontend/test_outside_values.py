"""A call never runs code that was traced from values which have since changed.

Each case makes some state, reads a number from it, and changes it. The oracle is that same read in
plain Python.
"""

# ruff: noqa: E501  (A table is easier to read with one line for each case.)
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import gc
import heapq
import itertools
import logging
import math
import operator
import os
import random
import sys
import threading
import types
import typing
import weakref
from types import SimpleNamespace as Bag

import numpy as np
import pytest
import torch

import pypto
from pypto import Tensor
from pypto.runtime import executable

SCALE = 2.0
VARIABLE = "OPENPTO_TEST_SCALE"


@pytest.fixture(autouse=True)
def _restore(monkeypatch):
    """Guards do not depend on the back end, so these tests use the one that compiles nothing."""
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    monkeypatch.setenv(VARIABLE, "2")
    monkeypatch.setitem(globals(), "SCALE", 2.0)


@dataclasses.dataclass
class Config:
    scale: float = 2.0


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


@dataclasses.dataclass
class Derived:
    config: Config

    def __post_init__(self):
        self.scale = self.config.scale


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


def stored_and_read(cls):
    made = cls()
    made.scale = 2
    return made.scale


class Mode(enum.Enum):
    SLOW = 2
    FAST = 3


Pair = collections.namedtuple("Pair", "first second")


class Operand:
    def __init__(self):
        self.scale = 2.0

    def __rmul__(self, other):
        return other * self.scale * SCALE

    def __float__(self):
        return self.scale

    def __len__(self):
        return int(self.scale)

    def __iter__(self):
        yield self.scale

    def __bool__(self):
        return self.scale > 2

    def __contains__(self, item):
        return item < self.scale

    def __str__(self):
        return str(self.scale)

    def __getitem__(self, key):
        return self.scale

    def __getattr__(self, name):
        if name != "fallback":
            raise AttributeError(name)
        return self.scale

    def __call__(self):
        return self.scale

    def __enter__(self):
        return self.scale

    def __exit__(self, *exception):
        pass

    @property
    def checked(self):
        if self.scale == 2:
            raise ValueError
        return self.scale


class Layer(torch.nn.Module):
    def __init__(self, scale=2.0):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return x * self.scale


def family():
    class Base:
        scale = 2.0

        def get(self):
            return self.scale

        @classmethod
        def of_class(cls):
            return cls.scale

    class Child(Base):
        def get(self):
            return super().get()

    return Child


def without_source(text, **names):
    exec(f"def function(state=None):\n    return {text}", names)
    return names["function"]


def module(**fields):
    vars(made := types.ModuleType("settings")).update(fields)
    return made


def scheduler():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=2.0)
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=1.5)


def chain(length):
    return functools.reduce(lambda rest, _: Bag(rest=rest), range(length), Bag(scale=2.0))


def last(link):
    while hasattr(link, "rest"):
        link = link.rest
    return link


def entered(state):
    with state as value:
        return value


def caught(state):
    try:
        return state.checked
    except ValueError:
        return 0


def matched(state):
    match state:
        case Config(scale=2.0) | [2.0] | {"scale": 2.0}:
            return 2
    return 3


def unpacked(state):
    first, *_ = state
    return first


def matched_by_value(state):
    match 2.0:
        case state.scale:
            return 2
    return 3


class Field:
    def __get__(self, owner, kind):
        return owner.scale


class Described(Config):
    field = Field()

    @functools.cached_property
    def cached(self):
        return self.scale


class Intercepting(Config):
    def __getattribute__(self, name):
        return super().__getattribute__(name)

    @functools.cache  # noqa: B019
    def settings(self):
        return Config()

    __hash__ = object.__hash__
    __eq__ = object.__eq__


class Number(float):
    scale = 2

    def __mul__(self, other):
        return self.scale


@dataclasses.dataclass(unsafe_hash=True)
class Hashed:
    scale: float = 2.0

    def __index__(self):
        return int(self.scale)


@typing.runtime_checkable
class Scaled(typing.Protocol):
    scale: float


def handled(state):
    try:
        raise KeyError
    except state[0]:
        return 2
    except KeyError:
        return 3


def dispatched():
    function = functools.singledispatch(lambda value: 0)
    function.register(int, lambda value: SCALE)
    return function


def delegated(state):
    yield from state


def undefined(_):
    try:
        return LATER
    except NameError:
        return 2


def imported(_):
    from test_settings import scale

    return scale


def imported_module(_):
    import test_settings

    return test_settings.scale


def install():
    sys.modules["test_settings"] = module(scale=2.0)
    return sys.modules["test_settings"]


def put(key, value=3.0):
    return lambda state: operator.setitem(state, key, value)


def rescale(find=lambda state: state):
    return lambda state: setattr(find(state), "scale", 3.0)


def set_global(_):
    globals()["SCALE"] = 3.0


def set_variable(_):
    os.environ[VARIABLE] = "3"


def npu_parameter():
    import torch_npu  # noqa: F401

    return [torch.nn.Parameter(torch.full([1], 2.0).npu())]


FIRST = operator.itemgetter(0)

GUARDED = {
    "slot": (Slotted, lambda s: s.scale, rescale()),
    "module": (lambda: module(scale=2.0), lambda s: s.scale, rescale()),
    "absent attribute": (Bag, lambda s: getattr(s, "scale", 2), rescale()),
    "new class": (lambda: {"scale": 2.0}, lambda s: type("Made", (), s).scale, put("scale")),
    "callable": (lambda: family()(), lambda s: 2 + callable(s), lambda s: setattr(type(s), "__call__", len)),
    "vars": (Config, lambda s: vars(s)["scale"], rescale()),
    "long list": (lambda: [Config() for _ in range(5000)], lambda s: s[4990].scale, rescale(lambda s: s[4990])),
    "long loop": (lambda: [Config() for _ in range(300)], lambda s: sum(x.scale for x in s), rescale(lambda s: s[-1])),
    "long chain": (lambda: chain(1200), lambda s: last(s).scale, rescale(last)),
    "long sum": (lambda: [0.0] * 5000, sum, put(4999)),
    "slice": (lambda: [2.0, 0.0], lambda s: s[:1][0], put(0)),
    "sign of zero": (lambda: [0.0], lambda s: math.copysign(1, s[0]), put(0, -0.0)),
    "sign of a listed zero": (lambda: [0.0], lambda s: math.copysign(1, *s), put(0, -0.0)),
    "bool for int": (lambda: [1], lambda s: len(str(s)), put(0, True)),
    "nan": (lambda: [math.nan], lambda s: math.isnan(s[0]), put(0)),
    "order of keys": (lambda: {2: 0, 3: 0}, lambda s: next(iter(s)), lambda s: s.update({2: s.pop(2)})),
    "get": (dict, lambda s: s.get("scale", 2), put("scale")),
    "in": (dict, lambda s: "scale" in s, put("scale")),
    "in a list": (lambda: [2.0], lambda s: 3.0 in s, put(0)),
    "items": (lambda: {"a": Config()}, lambda s: sum(x.scale for _, x in s.items()), rescale(lambda s: s["a"])),
    "keywords": (lambda: {"scale": 2.0}, lambda s: Config(**s).scale, put("scale")),
    "merged": (lambda: {"scale": 2.0}, lambda s: {**s}["scale"], put("scale")),
    "truth": (list, lambda s: 3 if s else 2, lambda s: s.append(0)),
    "not": (list, lambda s: not s, lambda s: s.append(0)),
    "filter of a comprehension": (list, lambda s: len([0 for _ in "a" if s]), lambda s: s.append(0)),
    "unpacking": (lambda: [2.0], unpacked, put(0)),
    "nested unpacking": (lambda: [[2.0]], lambda s: sum(x for [x] in s), lambda s: put(0)(s[0])),
    "yield from": (lambda: [2.0], lambda s: sum(delegated(s)), put(0)),
    "yielded list": (lambda: [[2.0]], lambda s: max(x for x in s)[0], lambda s: put(0)(s[0])),
    "key function": (lambda: {0: [1], 1: [2]}, lambda s: max((0, 1), key=lambda k: s[k]), lambda s: put(0)(s[0])),
    "heapq": (lambda: [2.0], lambda s: heapq.nsmallest(1, s)[0], put(0)),
    "zip": (lambda: [Config()], lambda s: sum(x.scale for x, _ in zip(s, "a")), rescale(FIRST)),
    "match a class": (Config, matched, rescale()),
    "match a value": (Config, matched_by_value, rescale()),
    "descriptor": (Described, lambda s: s.field, rescale()),
    "hidden descriptor": (Described, lambda s: s.field, lambda s: setattr(s, "field", 3)),
    "cached property": (Described, lambda s: s.cached, lambda s: setattr(s, "cached", 3)),
    "tuple of classes": (lambda: [(str, bytes)], lambda s: isinstance(1, s[0]), put(0, (str, int))),
    "defaultdict": (lambda: collections.defaultdict(int), lambda s: s["a"], put("a")),
    "counter": (collections.Counter, lambda s: s["a"], put("a")),
    "chain map": (lambda: collections.ChainMap({}, {"a": 2}), lambda s: s["a"], lambda s: put("a")(s.maps[0])),
    "set": (set, lambda s: 1 in s, lambda s: s.add(1)),
    "view of a dict": (dict, lambda s: len(s.keys()), put("a")),
    "logger": (lambda: logging.Logger("own", 20), lambda s: s.getEffectiveLevel(), lambda s: s.setLevel(10)),
    "__getattribute__": (Intercepting, lambda s: getattr(s, "cap", 2), lambda s: setattr(s, "cap", 3)),
    "cached method": (Intercepting, lambda s: s.settings().scale, rescale(lambda s: s.settings())),
    "own cache": (Config, lambda s: functools.cache(lambda: s.scale)(), rescale()),
    "subclass of float": (Number, lambda s: s * 1, rescale()),
    "set display": (Hashed, lambda s: len({s, Hashed()}), rescale()),
    "dict comprehension": (Hashed, lambda s: len({x: x for x in (s, Hashed())}), rescale()),
    "index": (Hashed, lambda s: next(enumerate("a", start=s))[0], rescale()),
    "protocol": (Bag, lambda s: isinstance(s, Scaled), rescale()),
    "except": (lambda: [(KeyError,)], handled, put(0, (ValueError,))),
    "filter": (lambda: {"a": []}, lambda s: len([*filter(lambda k: s[k], "a")]), lambda s: s["a"].append(0)),
    "new __bool__": (lambda: family()(), lambda s: not s, lambda s: setattr(type(s), "__bool__", lambda _: False)),
    "match a list": (lambda: [2.0], matched, put(0)),
    "match a dict": (lambda: {"scale": 2.0}, matched, put("scale")),
    "object as key": (lambda: [(a := Config.__new__(Operand)), {a: 2}], lambda s: s[1][s[0]], lambda s: put(s[0])(s[1])),
    "becomes an alias": (lambda: [Bag(), Bag()], lambda s: s[0] is s[1], lambda s: put(1, s[0])(s)),
    "stops being an alias": (lambda: [Config()] * 2, lambda s: s[0].scale + s[1].scale, put(1, Config(3.0))),
    "enum": (lambda: [Mode.SLOW], lambda s: s[0] == Mode.FAST, put(0, Mode.FAST)),
    "value of an enum": (lambda: [Mode.SLOW], lambda s: s[0].value, put(0, Mode.FAST)),
    "named tuple": (lambda: [Config()], lambda s: Pair(s[0], 1).first.scale, rescale(FIRST)),
    "post_init": (Config, lambda s: Derived(s).scale, rescale()),
    "replace": (Config, lambda s: dataclasses.replace(s).scale, rescale()),
    "deepcopy": (lambda: [Config()], lambda s: copy.deepcopy(s)[0].scale, rescale(FIRST)),
    "equality": (Config, lambda s: s == Config(), rescale()),
    "operator": (Operand, lambda s: 1.0 * s, rescale()),
    "global behind an operator": (Operand, lambda s: 1.0 * s, set_global),
    "float": (Operand, float, rescale()),
    "len": (Operand, len, rescale()),
    "own iterator": (Operand, lambda s: sum([*s]), rescale()),
    "own truth": (Operand, lambda s: 3 if s else 2, rescale()),
    "own in": (Operand, lambda s: 2.5 in s, rescale()),
    "own item": (Operand, lambda s: s[0], rescale()),
    "own call": (Operand, lambda s: s(), rescale()),
    "__getattr__": (Operand, lambda s: s.fallback, rescale()),
    "hidden __getattr__": (Operand, lambda s: s.fallback, lambda s: setattr(s, "fallback", 3)),
    "f-string": (Operand, lambda s: float(f"{s}"), rescale()),
    "with": (Operand, entered, rescale()),
    "property that raises": (Operand, caught, rescale()),
    "class attribute": (family, lambda s: s().get(), rescale(lambda s: s.__base__)),
    "class attribute that is hidden": (family, lambda s: s().get(), rescale()),
    "class method": (family, lambda s: s.of_class(), rescale()),
    "type of an object": (lambda: family()(), lambda s: type(s).scale, rescale(type)),
    "super": (lambda: family()(), lambda s: s.get(), lambda s: setattr(type(s).__base__, "get", lambda _: 3)),
    "new constructor": (family, lambda s: s().scale, lambda s: setattr(s, "__init__", rescale())),
    "new __call__": (lambda: type("Own", (Operand,), {})(), lambda s: s(), lambda s: setattr(type(s), "__call__", lambda _: 3)),
    "default": (lambda: lambda x=2: x, lambda s: s(), lambda s: setattr(s, "__defaults__", (3,))),
    "keyword default": (lambda: lambda *, x=2: x, lambda s: s(), lambda s: put("x")(s.__kwdefaults__)),
    "partial": (lambda: functools.partial(lambda x: x, x=2), lambda s: s(), lambda s: put("x")(s.keywords)),
    "bound method": (lambda: {0: 2}.get, lambda s: s(0), lambda s: put(0)(s.__self__)),
    "marked function": (lambda: [pypto.frontend.function(lambda: 2)], lambda s: s[0](), put(0, pypto.frontend.function(lambda: 3))),
    "torch module": (Layer, lambda s: s(1.0), rescale()),
    "new forward": (Layer, lambda s: s(1.0), lambda s: setattr(s, "forward", lambda x: 3)),
    "new hook": (Layer, lambda s: s(1.0), lambda s: s.register_forward_hook(lambda *_: 3)),
    "sequential": (lambda: torch.nn.Sequential(Layer()), lambda s: s(1.0), lambda s: s.append(Layer())),
    "module list": (lambda: torch.nn.ModuleList([Layer()]), lambda s: sum(x.scale for x in s), rescale(FIRST)),
    "module dict": (lambda: torch.nn.ModuleDict({"a": Layer()}), lambda s: sum(x.scale for x in s.values()), rescale(lambda s: s["a"])),
    "scheduler": (scheduler, lambda s: s.get_last_lr()[0], lambda s: (s.optimizer.step(), s.step())),
    "large array": (lambda: np.zeros(10_000), lambda s: s.sum(), put(9999)),
    "array element": (lambda: np.zeros((2, 2)), lambda s: s[1, 1], put((1, 1))),
    "array column": (lambda: np.zeros((2, 2)), lambda s: np.sum(s[:, 1]), put((1, 1))),
    "tensor through NumPy": (lambda: [torch.zeros(5000)], lambda s: s[0].max().item(), lambda s: put(4999)(s[0].numpy())),
    "npu parameter": (npu_parameter, lambda s: s[0].item(), lambda s: s[0].data.fill_(3.0)),
    "cached settings": (lambda: functools.cache(Config), lambda s: s().scale, rescale(lambda s: s())),
    "cleared cache": (lambda: functools.cache(lambda: SCALE), lambda s: s(), lambda s: (set_global(s), s.cache_clear())),
    "context variable": (lambda: contextvars.ContextVar("scale"), lambda s: s.get(2), lambda s: s.set(3)),
    "environment": (list, lambda _: int(os.environ[VARIABLE]), set_variable),
    "environ.get": (list, lambda _: int(os.environ.get(VARIABLE, "0")), set_variable),
    "getenv": (list, lambda _: int(os.getenv(VARIABLE)), set_variable),
    "in the environment": (list, lambda _: VARIABLE in os.environ, lambda _: os.environ.pop(VARIABLE)),
    "undefined global": (list, undefined, lambda _: globals().update(LATER=3)),
    "hidden builtin": (list, lambda _: abs(2), lambda _: globals().update(abs=lambda _: 3)),
    "globals()": (list, lambda _: globals()["SCALE"], set_global),
    "imported name": (install, imported, rescale()),
    "imported module": (install, imported_module, rescale()),
    "no source: argument": (Config, without_source("state.scale"), rescale()),
    "no source: global": (lambda: without_source("scale", scale=2), lambda s: s(), lambda s: put("scale")(s.__globals__)),
    "no source: module": (lambda: without_source("m.scale", m=module(scale=2)), lambda s: s(), rescale(lambda s: s.__globals__["m"])),
    "attribute dict": (lambda: AttributeDict(scale=2), lambda s: s.scale, lambda s: s.update(scale=3)),
    "behind a proxy": (lambda: Bag(kept=(kept := Config()), weak=weakref.proxy(kept)), lambda s: s.weak.scale, lambda s: setattr(s.kept, "scale", 3)),
    "new special method": (lambda: type("Empty", (), {}), stored_and_read, lambda s: setattr(s, "__setattr__", lambda x, name, _: vars(x).update({name: 3}))),
    "global setting": (lambda: pypto.set_global_config("test.scale", 2), lambda _: pypto.get_global_config("test.scale"), lambda _: pypto.set_global_config("test.scale", 3)),
}  # fmt: skip


def probe(read, state, by_argument):
    """A function that launches a kernel and gives what that has read, and a list of its traces."""
    traces, out = [], torch.zeros(1)

    def through_argument(out: Tensor(), given):
        traces.append(None)
        out[:] = pypto.ones(1) * float(read(given))

    def through_closure(out: Tensor(), _):
        traces.append(None)
        out[:] = pypto.ones(1) * float(read(state))

    kernel = pypto.jit(through_argument if by_argument else through_closure)
    return lambda: kernel(out, state if by_argument else None) or out.item(), traces


@pytest.mark.sampled
@pytest.mark.parametrize("by_argument", [False, True], ids=["closure", "argument"])
@pytest.mark.parametrize(("make", "read", "change"), GUARDED.values(), ids=GUARDED)
def test_a_change_is_noticed_and_nothing_else_is_traced_again(make, read, change, by_argument):
    launch, traces = probe(read, state := make(), by_argument)
    before = read(state)
    try:
        assert launch() == launch() == before
        assert len(traces) <= 1  # An earlier test may have left an equal kernel.
        change(state)
        assert launch() == launch() == read(state) != before
    finally:
        globals().pop("LATER", None), globals().pop("abs", None)


UNGUARDED = {
    "eval": (list, lambda _: eval("SCALE"), set_global),
    "subclasses": (lambda: [type("Base", (), {})], lambda s: len(s[0].__subclasses__()), lambda s: s.append(type("Derived", (s[0],), {}))),
    "type hints": (lambda: type("Empty", (), {}), lambda s: len(typing.get_type_hints(s)), lambda s: setattr(s, "__annotations__", {"a": int})),
    "singledispatch": (dispatched, lambda s: s(1), set_global),
    "method of a module": (torch.nn.Module, lambda s: len([*s.children()]), lambda s: s.add_module("a", Layer())),
    "no source: environment": (list, without_source("int(os.environ[name])", os=os, name=VARIABLE), set_variable),
    "no source: import": (install, without_source("__import__('test_settings').scale"), rescale()),
}  # fmt: skip


@pytest.mark.parametrize(("make", "read", "change"), UNGUARDED.values(), ids=UNGUARDED)
def test_a_change_is_noticed_where_no_guard_can_see_it(make, read, change):
    launch, _ = probe(read, state := make(), by_argument=False)
    assert launch() == launch() == (before := read(state))
    change(state)
    assert launch() == read(state) != before


def test_an_import_that_has_failed_is_tried_again(monkeypatch):
    def read(_):
        try:
            import optional_settings
        except ImportError:
            return 2
        return optional_settings.scale

    launch, _ = probe(read, None, by_argument=False)
    assert launch() == 2
    monkeypatch.setitem(sys.modules, "optional_settings", Bag(scale=3))
    assert launch() == 3


def layers():
    yield from MODEL.stack


MODEL = Bag(stack=torch.nn.ModuleList([Layer(), Layer()]), named={"a": Layer()})
PRECISE = {
    "module list": lambda: sum(x.scale for x in MODEL.stack),
    "items": lambda: sum(x.scale for _, x in MODEL.named.items()),
    "zip": lambda: max(x.scale * k for k, x in zip((1, 2), MODEL.stack)),
    "generator": lambda: [x.scale for x in layers()][-1],
    "call": lambda: MODEL.stack[0](len(MODEL.stack)) if MODEL.stack else 0,
    "named tuple": lambda: Pair(*MODEL.stack).first.scale,
    "dataclass": lambda: Config(MODEL).scale.stack[1].scale,
    "isinstance": lambda: isinstance(MODEL.stack[0], Layer),
    "key": lambda: {MODEL.stack[0]: 2}[MODEL.stack[0]],
}


@pytest.mark.parametrize("read", PRECISE.values(), ids=PRECISE)
def test_what_was_not_read_may_change(read):
    launch, traces = probe(lambda _: read(), None, by_argument=False)
    for k in range(3):
        for layer in *MODEL.stack, MODEL.named["a"]:
            layer.unread = k
        assert launch() == read()
    assert len(traces) == 1


def test_what_the_language_is_given_is_guarded_whole():
    shape, window = [1], [(slice(0, 1),)]

    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        out[window[0]] = x[window[0]] + pypto.sum(pypto.ones(shape), 0, keepdim=True)

    x = torch.tensor([10.0, 20.0])
    for shape[0], start in (1, 0), (2, 0), (2, 1):
        window[0] = (slice(start, start + 1),)
        kernel(x, out := torch.zeros(2))
        assert out[start] == x[start] + shape[0]


def count_and_read(state):
    state.scale += 1
    return state.scale


def count_in_class(state):
    type(state).scale += 1
    return state.scale


def count_and_sum(state):
    state[0] += 1
    return sum(state)


def append_and_measure(state):
    state.append(None)
    return len(state)


def extend_and_measure(state):
    state.log += [None]
    return len(state.alias)


def delete_and_read(state):
    del state[0]
    return state[0]


CHANGING = {
    "counter": (Config, count_and_read),
    "counter in a class": (lambda: family()(), count_in_class),
    "intercepted counter": (Intercepting, count_and_read),
    "counter in a list": (lambda: [0], count_and_sum),
    "append": (list, append_and_measure),
    "+= on a list": (lambda: Bag(log=(log := []), alias=log), extend_and_measure),
    "del": (lambda: [*range(9)], delete_and_read),
    "pop": (lambda: [*range(9)], lambda s: s.pop()),
    "iterator": (itertools.count, next),
    "generator": (lambda: (k for k in range(9)), lambda s: next(k for k in s)),
    "random": (lambda: random.Random(1), lambda s: s.randrange(1000)),
    "NumPy's random": (lambda: np.random.default_rng(1), lambda s: s.integers(1000)),
    "torch's random": (lambda: torch.manual_seed(1) and None, lambda _: torch.randint(1000, ()).item()),
    "random method": (lambda: torch.manual_seed(1) and None, lambda _: torch.zeros(1).random_(1000).item()),
    "no source: random": (lambda: random.seed(1), without_source("random.randrange(1000)", random=random)),
    "in place": (lambda: [torch.zeros(1)], lambda s: s[0].add_(1).item()),
}  # fmt: skip


@pytest.mark.parametrize(("make", "read"), CHANGING.values(), ids=CHANGING)
def test_what_differs_at_each_call_is_traced_at_each_call(make, read):
    state = make()
    expected = [read(state) for _ in range(4)]
    launch, _ = probe(read, make(), by_argument=True)
    assert [launch() for _ in range(4)] == expected


def test_a_file_is_read_at_each_call_but_each_program_is_compiled_once(tmp_path, monkeypatch):
    launch, _ = probe(lambda path: path.read_text(), tmp_path / "scale", by_argument=False)
    made, make = [], executable.Executable.__init__
    monkeypatch.setattr(executable.Executable, "__init__", lambda *x: made.append(make(*x)))
    for scale in 12, 12, 13, 12, 13:
        (tmp_path / "scale").write_text(str(scale))
        assert launch() == scale
    assert len(made) == 2


def test_a_cache_that_the_kernel_fills_settles():
    def read(cache):
        if "scale" not in cache:
            cache["scale"] = 2.0
        return cache["scale"]

    launch, traces = probe(read, cache := {}, by_argument=False)
    assert [launch() for _ in range(4)] == [2] * 4 and len(traces) == 2
    cache["scale"] = 3.0
    assert launch() == 3


def test_logs_counters_and_scratch_fields_are_no_reason_to_trace_again(capsys):
    def read(state):
        state.calls += 1
        state.counts["traces"] += 1
        state.log.append(state)
        state.scratch = [state.scale]
        print("traced", state.scale)
        logging.getLogger(__name__).debug("%s", state)
        return state.scratch[0]

    state = Bag(calls=0, counts={"traces": 0}, log=[], scale=2.0, unread=0)
    launch, _ = probe(read, state, by_argument=True)
    for state.unread in range(3):
        assert launch() == 2
    assert (state.calls, state.counts, len(state.log)) == (1, {"traces": 1}, 1)


def test_kernels_of_a_factory_are_shared_unless_each_has_a_log_of_its_own():
    def factory(log):
        @pypto.jit
        def kernel(x: Tensor()):
            log.append(None)

        kernel(torch.zeros(1))
        return len(log)

    shared = []
    assert [factory(shared) for _ in range(3)] == [1, 1, 1]
    for _ in range(3):
        assert factory([]) == 1
        gc.collect(0)


def test_a_write_shows_through_an_alias_that_is_new():
    @pypto.jit
    def kernel(out: Tensor(), first, second):
        first.scale = 5.0
        out[:] = pypto.ones(1) * second.scale

    kernel(out := torch.zeros(1), Config(), Config())
    kernel(out, *[Config()] * 2)
    assert out.item() == 5


def read_after(flag, state):
    if flag[0] > 0:
        state.n = 7
    return state.n


def read_on_the_other_side(flag, state):
    if flag[0] > 0:
        state.n = n = 7
    else:
        n = state.n
    return n


def count_in_a_loop(flag, state):
    for _ in pypto.loop(flag[0]):
        state.n += 1
    return state.n


@pytest.mark.parametrize("read", [read_after, read_on_the_other_side, count_in_a_loop])
@pytest.mark.parametrize("first", [1, 7])
def test_a_write_on_one_path_does_not_hide_the_old_value_from_the_other(read, first):
    @pypto.jit
    def kernel(flag: Tensor(), out: Tensor(), state):
        out[0] = read(flag, state)

    flag, out = torch.zeros(2, 1, dtype=torch.int32)
    for n in first, 2:
        kernel(flag, out, Bag(n=n))
        assert out.item() == n


def test_an_outside_object_may_hold_a_kernels_variables():
    state, traces = Bag(), []

    @pypto.jit
    def kernel(x: Tensor(), out: Tensor()):
        traces.append(None)
        state.rows = 0
        for i in pypto.loop(3):
            if i == 1:
                state.step, state.tile = 2, x * 2.0
            else:
                state.step, state.tile = 1, x * 1.0
            state.rows += state.step
            out[:] = out + state.tile
        out[:] = out * state.rows

    for _ in range(3):
        kernel(torch.ones(1), out := torch.zeros(1))
        assert out.item() == 16
    assert len(traces) == 1


def test_variants_coexist_and_equal_objects_share_one():
    traces = []

    @pypto.jit
    def kernel(x: Tensor(), *configs, **more):
        traces.append(None)
        x[:] = x * configs[0].scale * SCALE * next(iter(more.values()))

    for scale, globals()["SCALE"] in [(2.0, 1.0), (3.0, 1.0), (2.0, 5.0)] * 3:
        kernel(x := torch.ones(1), Config(scale), a=1.0, b=7.0)
        assert x.item() == scale * SCALE
    assert len(traces) == 2  # The global is a constant until it changes.
    kernel(x := torch.ones(1), Config(2.0), b=7.0, a=1.0)
    assert x.item() == 70


def test_a_global_that_another_thread_rebinds_during_the_trace():
    asked, answered = threading.Lock(), threading.Lock()
    asked.acquire(), answered.acquire()

    def rebind():
        with asked:
            set_global(None)
            answered.release()

    @functools.cache
    def pause():
        asked.release(), answered.acquire()

    @pypto.jit
    def kernel(out: Tensor()):
        out[:] = pypto.ones(1) * SCALE
        pause()

    threading.Thread(target=rebind).start()
    kernel(out := torch.zeros(1))
    kernel(out)
    assert out.item() == 3


@pytest.mark.parametrize("way", ["closure", "argument", "whole", "class", "unguarded"])
def test_a_kernel_keeps_no_object_alive(way):
    def run():
        weights = torch.ones(3)

        class Model(Layer):
            def get(self):
                return weights.shape[0]

        model = Model()
        read = {
            "whole": lambda s: len(str([weights.sum()])),
            "class": lambda s: Model().get(),
            "unguarded": lambda s: s.get() + random.randrange(1),
        }.get(way, Model.get)
        launch, _ = probe(read, model, by_argument=way == "argument")
        launch(), launch()
        return weakref.ref(weights), weakref.ref(model)

    references = run()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_kernel_that_lives_on_does_not_keep_its_arguments():
    @pypto.jit
    def kernel(x: Tensor(), trips: Tensor(), layer):
        layer.count = 0
        for _ in pypto.loop(trips[0]):
            layer.count += 1
            x[:] = layer(x) * layer.count

    kernel(torch.ones(1), torch.tensor([2]), layer := Layer())
    reference = weakref.ref(layer)
    del layer
    gc.collect()
    assert reference() is None
