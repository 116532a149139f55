"""Prints the loop IR, as LLVM assembly."""

import functools
import struct
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from pypto import _switches
from pypto.backends.cpu.loop import verifier
from pypto.backends.cpu.loop.builder import Routine
from pypto.backends.cpu.loop.values import Block, Branch, Repeat, Value
from pypto.ir.types import Type

# LLVM's name for each operation on signed integers, unsigned ones and floats.
_BINARY = {
    "add": ("add", "add", "fadd"),
    "sub": ("sub", "sub", "fsub"),
    "mul": ("mul", "mul", "fmul"),
    "div": ("sdiv", "udiv", "fdiv"),
    "rem": ("srem", "urem", "frem"),
    "and": ("and", "and"),
    "or": ("or", "or"),
    "xor": ("xor", "xor"),
    "shl": ("shl", "shl"),
    "shr": ("ashr", "lshr"),
    "eq": ("icmp eq", "icmp eq", "fcmp oeq"),
    "ne": ("icmp ne", "icmp ne", "fcmp une"),
    "lt": ("icmp slt", "icmp ult", "fcmp olt"),
    "le": ("icmp sle", "icmp ule", "fcmp ole"),
    "unordered": ("", "", "fcmp uno"),
}
_FLOATS = {Type.F16: "half", Type.BF16: "bfloat", Type.F32: "float", Type.F64: "double"}
_COLUMN = {"i": 0, "u": 1, "b": 1, "f": 2}

_PRELUDE = """\
@zeros = private constant [2048 x i8] zeroinitializer, align 64
!0 = !{i32 1}
!1 = !{!"branch_weights", i32 1, i32 1000}
attributes #0 = { nounwind noinline }
attributes #1 = { nounwind noinline optnone }
"""


class _Definition(NamedTuple):
    name: str
    text: str  # It begins with the parameters.
    callees: dict[str, int]  # It names these routines, which take so many arguments.


class Module:
    """A set of routines, in which those with equal bodies are one."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._definitions: list[_Definition] = []
        self._taken = 0
        self.exports: list[str] = []

    def add(self, routine: Routine, *, export: bool = False) -> str:
        """Gives the name to call it by."""
        if _switches.verify_ir():
            verifier.verify(routine)
        printer = _Printer(routine)
        body = printer.text()
        if export or body not in self._names:
            name = routine.name if export else f"{routine.name}{len(self._definitions)}"
            self._names[body] = name
            # A routine may end up in another part. Its address does not depend on its parameters.
            addressed = {symbol: 0 for symbol in printer.symbols if symbol in self._names.values()}
            self._definitions.append(_Definition(name, body, addressed | printer.callees))
            self.exports += [name] * export
        return self._names[body]

    @property
    def imports(self) -> list[str]:
        return list(_imports(self._definitions))

    def text(self) -> str:
        return _text(self._definitions, self.exports)

    def take_parts(self, length: int, *, is_complete: bool) -> Iterator[str]:
        """The routines not yet taken, in texts of about `length` that compile separately.

        A shorter rest is left for later, until the module is complete.
        """
        part: list[_Definition] = []
        for definition in self._definitions[self._taken :]:
            part.append(definition)
            is_last = is_complete and definition is self._definitions[-1]
            if is_last or sum(len(x.text) for x in part) >= length:
                self._taken += len(part)
                yield _text(part, {x.name for x in part})
                part = []


def _imports(definitions: Sequence[_Definition]) -> dict[str, int]:
    own = {x.name for x in definitions}
    return {name: n for x in definitions for name, n in x.callees.items() if name not in own}


def _text(definitions: Sequence[_Definition], visible: Container[str]) -> str:
    lines = [_PRELUDE]
    for name, count in _imports(definitions).items():
        lines.append(f"declare i64 @{name}({', '.join(['i64'] * count)})")
    for name, text, _ in definitions:
        lines.append(f"define {'' if name in visible else 'internal '}i64 @{name}{text}")
    return "\n".join(lines)


@functools.cache
def _element(dtype: Type) -> str:
    return _FLOATS.get(dtype) or ("i1" if dtype is Type.BOOL else f"i{8 * dtype.size}")


@functools.cache
def _vector(dtype: Type | None, lanes: int) -> str:
    element = _element(dtype) if dtype else "ptr"
    return element if lanes == 1 else f"<{lanes} x {element}>" if lanes else "void"


def _type(value: Value) -> str:
    return _vector(None if value.op in ("pointer", "advance") else value.dtype, value.lanes)


def _literal(number: float, dtype: Type) -> str:
    if dtype.is_half:
        bits = dtype.half_bits(number)
        return f"0x{'H' if dtype is Type.F16 else 'R'}{bits:04X}"
    if dtype.is_float:
        return "0x" + struct.pack(">d", number).hex()
    return str(number).lower()


def _cast(source: Type, target: Type) -> str:
    if source.is_float and target.is_float:
        return "fpext" if target.size > source.size else "fptrunc"
    if source.is_float:
        return "fptosi" if target.kind == "i" else "fptoui"
    if target.is_float:
        return "sitofp" if source.kind == "i" else "uitofp"
    if source is Type.BOOL or target.size > source.size:
        return "sext" if source.kind == "i" else "zext"
    return "trunc" if target.size < source.size else "bitcast"


class _Printer:
    def __init__(self, routine: Routine) -> None:
        self.routine = routine
        self.names = {param: f"%p{param.attr}" for param in routine.params}
        self.frame: list[str] = []
        self.lines: list[str] = []
        self.callees: dict[str, int] = {}
        self.symbols: list[str] = []  # It takes the addresses of these routines and variables.
        self.label = "entry"
        self.count = 0

    def text(self) -> str:
        self.block(self.routine.body)
        lines = ["entry:", *self.frame, *self.lines, f"ret {self.typed(self.routine.result)}"]
        head = f"({self.list(self.routine.params)}) #{0 if self.routine.is_hot else 1} {{"
        return "\n".join([head, *lines, "}\n"])

    def fresh(self, prefix: str = "%v") -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def name(self, value: Value) -> str:
        if (text := self.names.get(value)) is None:
            element = _element(value.dtype)
            if value.op == "const":
                text = _literal(value.attr, value.dtype)
                text = text if value.lanes == 1 else f"splat ({element} {text})"
            elif value.op == "iota":
                text = f"<{', '.join(f'{element} {lane}' for lane in range(value.lanes))}>"
            else:
                text = self.name(value.args[0]) if value.op == "same" else self.fresh()
            self.names[value] = text
        return text

    def typed(self, value: Value) -> str:
        return f"{_type(value)} {self.names.get(value) or self.name(value)}"

    def list(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.typed, values))

    def step(self, instruction: str) -> str:
        """An intermediate result of an instruction that LLVM spells in several."""
        name = self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return name

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def block(self, block: Block) -> None:
        for item in block.items:
            if isinstance(item, Repeat):
                self.repeat(item)
            elif isinstance(item, Branch):
                self.branch(item)
            else:
                text = self.instruction(item)
                self.lines.append(f"{self.name(item)} = {text}" if item.lanes else text)

    def phis(self, triples: Iterable[tuple[Value, Value, Value]], first: str, second: str) -> str:
        return "\n".join(
            f"{self.name(phi)} = phi {_type(phi)} "
            f"[{self.name(a)}, %{first}], [{self.name(b)}, %{second}]"
            for phi, a, b in triples
        )

    def repeat(self, loop: Repeat) -> None:
        before, head, after = self.label, self.fresh("loop"), self.fresh("done")
        self.lines.append(f"br label %{head}")
        self.start(head)
        at = len(self.lines)
        self.block(loop.body)
        self.lines.insert(at, self.phis(loop.carried, before, self.label))
        self.lines.append(f"br {self.typed(loop.again)}, label %{head}, label %{after}")
        self.start(after)

    def branch(self, branch: Branch) -> None:
        """Each block costs LLVM time, so a side that is empty, or always runs, has none."""
        if branch.condition.constant:
            self.block(branch.then)
            self.names |= {phi: self.name(value) for phi, value, _ in branch.merged}
            return
        then, after = self.fresh("then"), self.fresh("join")
        otherwise = self.fresh("else") if branch.otherwise.items else after
        jump = f"br {self.typed(branch.condition)}, label %{then}, label %{otherwise}"
        self.lines.append(jump + ", !prof !1" * branch.rare)
        before = self.label

        def side(label: str, block: Block) -> str:
            self.start(label)
            self.block(block)
            self.lines.append(f"br label %{after}")
            return self.label

        taken = side(then, branch.then)
        skipped = side(otherwise, branch.otherwise) if branch.otherwise.items else before
        self.start(after)
        self.lines.append(self.phis(branch.merged, taken, skipped))

    def as_vector(self, value: Value) -> str:
        """Shuffles and masked accesses take no scalars."""
        if value.lanes > 1:
            return self.typed(value)
        kind = f"<1 x {_type(value)}>"
        return f"{kind} " + self.step(f"insertelement {kind} poison, {self.typed(value)}, i32 0")

    def fenced(self, scalar: Value) -> str:
        """LLVM may abort on the splat of a float that it finds to be constant. This hides that."""
        source = scalar.args[0] if scalar.op == "bitcast" else scalar
        if (kind := _type(scalar)) not in ("float", "double") or source.op == "load":
            return self.typed(scalar)  # a fence would part a load from its broadcast
        return f"{kind} " + self.step(f"call {kind} @llvm.arithmetic.fence({self.typed(scalar)})")

    def instruction(self, value: Value) -> str:
        args, kind = value.args, _type(value)
        if names := _BINARY.get(value.op):
            name = names[_COLUMN[args[0].dtype.kind]]
            return f"{name} {self.typed(args[0])}, {self.name(args[1])}"
        match value.op:
            case "neg":
                return f"fneg {self.list(args)}"
            case "select":
                return f"select {self.list(args)}"
            case "convert":
                return f"{_cast(args[0].dtype, value.dtype)} {self.list(args)} to {kind}"
            case "bitcast":
                return f"bitcast {self.list(args)} to {kind}"
            case "mask_bits" if args[0].lanes == 64:
                return f"bitcast {self.list(args)} to i64"
            case "mask_bits":
                bits = self.step(f"bitcast {self.list(args)} to i{args[0].lanes}")
                return f"zext i{args[0].lanes} {bits} to i64"
            case "splat":
                one = self.step(f"insertelement {kind} poison, {self.fenced(args[0])}, i32 0")
                picks = f"<{value.lanes} x i32> zeroinitializer"
                return f"shufflevector {kind} {one}, {kind} poison, {picks}"
            case "shuffle" if value.lanes == 1:
                source, lane = divmod(value.attr[0], args[0].lanes)
                return f"extractelement {self.as_vector(args[source])}, i32 {lane}"
            case "shuffle":
                picks = f"<{value.lanes} x i32> <{', '.join(f'i32 {k}' for k in value.attr)}>"
                return f"shufflevector {', '.join(map(self.as_vector, args))}, {picks}"
            case "intrinsic":
                return f"call {kind} @llvm.{value.attr}({self.list(args)})"
            case "instruction":
                return f"call {kind} @{value.attr}({self.list(args)})"
            case "call" if value.attr is None:
                return f"call i64 {self.name(args[0])}({self.list(args[1:])})"
            case "call":
                self.callees[value.attr] = len(args)
                return f"call i64 @{value.attr}({self.list(args)})"
        return self.memory(value)

    def memory(self, value: Value) -> str:
        args, kind = value.args, _type(value)
        match value.op:
            case "pointer":
                return f"inttoptr {self.list(args)} to {kind}"
            case "advance":
                return f"getelementptr i8, {self.list(args)}"
            case "stack":
                slot = self.fresh()
                self.frame.append(f"{slot} = alloca [{value.attr} x i8], align 64")
                return f"ptrtoint ptr {slot} to i64"
            case "zeros":
                return "ptrtoint ptr @zeros to i64"
            case "symbol":
                self.symbols.append(value.attr)
                return f"ptrtoint ptr @{value.attr} to i64"
            case "load" if len(args) == 1 and args[0].lanes == 1:
                return f"load {kind}, {self.list(args)}, align 1"
            case "load":
                name = "gather" if args[0].lanes > 1 else "load"
                mask = self.list(args[1:]) or f"<{value.lanes} x i1> splat (i1 true)"
                operands = f"{self.typed(args[0])}, {mask}, {kind} zeroinitializer"
                return f"call {kind} @llvm.masked.{name}({operands})"
            case "store" if len(args) == 2 and args[0].lanes == 1:
                return f"store {self.list(args[::-1])}, align 1"
            case "store":
                name = "scatter" if args[0].lanes > 1 else "store"
                every = f"<{args[1].lanes} x i1> splat (i1 true)"
                mask = self.as_vector(args[2]) if args[2:] else every
                operands = f"{self.as_vector(args[1])}, {self.typed(args[0])}, {mask}"
                return f"call void @llvm.masked.{name}({operands})"
            case "stream":
                size = min(args[1].lanes * value.dtype.size, 4 * self.routine.target.lanes)
                return f"store {self.list(args[::-1])}, align {size}, !nontemporal !0"
            case "fence":
                return "call void @llvm.x86.sse.sfence()"
            case "prefetch":
                return f"call void @llvm.prefetch({self.list(args)}, i32 0, i32 2, i32 1)"
            case "atomic" if value.attr == "load":
                return f"load atomic i64, {self.list(args)} seq_cst, align 8"
            case "atomic" if value.attr == "store":
                return f"store atomic {self.list(args[::-1])} release, align 8"
            case "atomic" if value.attr == "cmpxchg":
                pair = self.step(f"cmpxchg {self.list(args)} seq_cst seq_cst")
                return f"extractvalue {{i64, i1}} {pair}, 0"
            case "atomic":
                return f"atomicrmw {value.attr} {self.list(args)} seq_cst"
        raise AssertionError(f"unknown instruction {value.op}")
