"""The messages between the C++ headers and the compiler.

A message is its length and its values. A value is a tag and a 64-bit number, and then perhaps that
many bytes or values:

    n None    b bool    i int    u unsigned    f float    o the object with this id
    s text    x bytes   l list   d dict of keywords       k keyword: a name and a value
    e enum member: a class and a number    c Element: a dtype and a number    * a list to splice in
"""

import enum
import io
import itertools
import secrets
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import pypto

GREETING = b"openpto1"  # the last character is the protocol's version

_HEAD, _LENGTH = struct.Struct("=cq"), struct.Struct("=Q")


class Keyword(NamedTuple):
    name: str
    value: Any


class Objects:
    """What the program holds handles to."""

    def __init__(self) -> None:
        self._held: dict[int, object] = {}
        self._ids = itertools.count(secrets.randbits(62))  # unlike those of a process that died

    def add(self, value: object) -> int:
        self._held[number := next(self._ids)] = value
        return number

    def get(self, number: int) -> object:
        if number not in self._held:
            raise ValueError("a tensor, scalar or kernel here belongs to a compiler that has died")
        return self._held[number]

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._held.pop(number, None)


def receive(stream: io.BufferedIOBase) -> bytes:
    """The next message, or nothing once the program has ended."""
    head = stream.read(_LENGTH.size)
    return stream.read(*_LENGTH.unpack(head)) if len(head) == _LENGTH.size else b""


def send(stream: io.BufferedIOBase, message: bytes) -> None:
    stream.write(_LENGTH.pack(len(message)) + message)
    stream.flush()


def decode(stream: io.BytesIO, objects: Objects) -> Any:
    head = stream.read(_HEAD.size)
    tag, number = _HEAD.unpack(head)
    match tag:
        case b"n":
            return None
        case b"b":
            return bool(number)
        case b"i":
            return number
        case b"u":
            return number % 2**64
        case b"f":
            return struct.unpack("=d", head[1:])[0]
        case b"o":
            return objects.get(number)
        case b"s":
            return stream.read(number).decode(errors="surrogateescape")
        case b"x":
            return stream.read(number)
    items: list[Any] = []
    for _ in range(number):
        item = decode(stream, objects)
        items += item if type(item) is tuple else [item]
    match tag:
        case b"d":
            return dict(items)
        case b"k":
            return Keyword(*items)
        case b"e":
            return getattr(pypto, items[0])(items[1])
        case b"c":
            return pypto.Element(*items)
        case b"*":
            return tuple(items[0])
    return items


def encode(value: object, objects: Objects) -> bytes:
    match value:
        case None:
            return _HEAD.pack(b"n", 0)
        case int():
            return _HEAD.pack(b"i", value)
        case enum.Enum():
            return _HEAD.pack(b"i", value.value)
        case pypto.SymbolicScalar() if value.is_immediate():
            return _HEAD.pack(b"i", value.concrete())
        case str():
            text = value.encode(errors="surrogateescape")
            return _HEAD.pack(b"s", len(text)) + text
        case bytes():
            return _HEAD.pack(b"x", len(value)) + value
        case list() | tuple():
            return _HEAD.pack(b"l", len(value)) + b"".join(encode(x, objects) for x in value)
    return _HEAD.pack(b"o", objects.add(value))
