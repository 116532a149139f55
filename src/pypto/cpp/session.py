"""Answers the requests of a C++ program, each as if it had been made from its line."""

import functools
import io
import operator
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import pypto
from pypto.cpp import operations, wire
from pypto.cpp.recorder import Recorder
from pypto.error import PyptoError, Span

# Over two lines, so that errors mark the whole of the program's line and not some columns.
_CALL = compile("call(\n)", "", "eval")


@functools.lru_cache(maxsize=4096)
def _call_at(file: str, line: int) -> CodeType:
    """The compiler finds the user's line on the stack, so we put a frame with it there."""
    return _CALL.replace(co_filename=file, co_firstlineno=max(line, 1))


class Session:
    def __init__(self) -> None:
        self._objects, self._recorder = wire.Objects(), Recorder()

    def serve(self, request: bytes) -> bytes:
        """`[result]`, or `[file, line, text]` for an error."""
        stream, objects = io.BytesIO(request), self._objects
        file, line, is_exact, name, released = wire.decode(stream, objects)
        try:
            given = wire.decode(stream, objects)
            keywords = dict(x for x in given if isinstance(x, wire.Keyword))
            positional = [x for x in given if not isinstance(x, wire.Keyword)]
            call = functools.partial(self._find(name), *positional, **keywords)
            return wire.encode([eval(_call_at(file, line), {"call": call})], objects)
        except Exception as error:
            return wire.encode(_report(error, Span(file, line), is_exact), objects)
        finally:
            objects.release(released)
            sys.stdout.flush()

    def _find(self, name: str) -> Callable[..., Any]:
        found: Callable[..., Any]
        if name.startswith("."):
            found = functools.partial(_member, name[1:])
        elif name.startswith(":"):
            found = getattr(self._recorder, name[1:], None) or getattr(operations, name[1:])
        else:
            found = operator.attrgetter(name)(pypto)
        return found


def _member(name: str, owner: object, *arguments: object) -> object:
    member = getattr(owner, name)
    return member(*arguments) if callable(member) else member


def _report(error: Exception, span: Span, is_exact: bool) -> tuple[str, int, str]:
    text = str(error) or type(error).__name__
    if isinstance(error, PyptoError) and error.span:
        span, text = error.span, text.replace(f"\n{error.span.excerpt()}", "")
    if not is_exact:
        return span.file, span.line, f"at or after this line: {text}"
    _, _, source = Span(span.file, span.line).excerpt().partition("\n")
    first, newline, rest = text.partition("\n")
    return span.file, span.line, "\n".join(filter(None, [first, source])) + newline + rest
