"""Finds the source of a function, and compiles its rewritten form."""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import linecache
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from weakref import WeakValueDictionary

from pypto import _locks
from pypto._locks import cached_property
from pypto.frontend.rewrite import HOOKS, Definition, rewrite

_IMPORTED_AT = time.time()
_KEPT_SOURCES = 2048
_parsing = _locks.lock()  # Python 3.11 counts the depth of all threads' syntax trees together


@dataclass(frozen=True, eq=False)
class Source:
    definition: Definition
    original: CodeType

    @cached_property
    def rewritten(self) -> CodeType:
        with _parsing:
            rewrite(definition := _bare(self.definition))
            code = _compile(definition, self.original)
            _rewritten.update((id(inner), inner) for inner in nested(code))
        return code


# By the identity of code objects: equal ones may come from different files.
_sources: dict[int, tuple[CodeType, Source | None]] = {}
_rewritten: WeakValueDictionary[int, CodeType] = WeakValueDictionary()


def is_rewritten(code: CodeType) -> bool:
    return id(code) in _rewritten


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def find(function: FunctionType) -> Source | None:
    """The function's source, if there is one that can be trusted."""
    with _parsing:
        return _find(function)


def _find(function: FunctionType) -> Source | None:
    code = function.__code__
    if (entry := _sources.pop(id(code), None)) is None:
        file = code.co_filename
        linecache.checkcache(file)
        text = "".join(linecache.getlines(file, function.__globals__))
        if not text and file == "<string>" and sys.argv[:1] == ["-c"]:
            text = sys.orig_argv[-len(sys.argv)]
        candidates = _definitions(text).get((code.co_name, code.co_firstlineno), [])
        definition = _choose(candidates, code)
        if definition and _may_have_changed(file) and not _compiles_to(definition, code):
            definition = None
        entry = code, Source(definition, code) if definition else None
    _sources[id(code)] = entry  # the latest used comes last
    if len(_sources) > _KEPT_SOURCES:
        _sources.pop(next(iter(_sources)), None)
    return entry[1]


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], list[Definition]]:
    found: dict[tuple[str, int], list[Definition]] = {}
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = min(part.lineno for part in (node, *node.decorator_list))
            found.setdefault((node.name, first), []).append(node)
    return found


def _choose(candidates: list[Definition], code: CodeType) -> Definition | None:
    """Lambdas can share a line. Ours is the innermost whose body holds all the instructions."""
    if len(candidates) > 1:
        spans = [p for p in code.co_positions() if None not in p and (p[2], p[3]) != (0, 0)]
        starts = [(line or 0, column or 0) for line, _, column, _ in spans]
        ends = [(line or 0, column or 0) for _, line, _, column in spans]
        candidates = [
            node
            for node in candidates
            if isinstance(node, ast.Lambda) and spans
            if (node.body.lineno, node.body.col_offset) <= min(starts)
            if (node.end_lineno or 0, node.end_col_offset or 0) >= max(ends)
        ]
    return candidates[-1] if candidates else None


def _may_have_changed(file: str) -> bool:
    return file == "<string>" or (os.path.isfile(file) and os.path.getmtime(file) > _IMPORTED_AT)


def _compiles_to(definition: Definition, code: CodeType) -> bool:
    """A rough check, as the same source gives different instructions in different surroundings."""

    def words(root: CodeType) -> set[object]:
        return {
            word
            for part in nested(root)
            for word in (*part.co_names, *part.co_varnames, *part.co_consts)
            if isinstance(word, int | float) or word in (*part.co_names, *part.co_varnames)
        }

    if any(isinstance(node, ast.Assert) for node in ast.walk(definition)):
        return True  # test runners compile these in their own way
    return words(_compile(_bare(definition), code)) == words(code)


def _bare(definition: Definition) -> Definition:
    """A copy without the parts that were evaluated when the function was made."""
    arguments = copy.copy(definition.args)
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    bare = copy.copy(definition)
    bare.args = arguments
    if not isinstance(bare, ast.Lambda):
        bare.decorator_list, bare.returns = [], None
    bare = copy.deepcopy(bare)
    for node in ast.walk(bare.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return bare


def _compile(definition: Definition, like: CodeType) -> CodeType:
    """Compiles it inside a function that has its free variables, and in a class named like its own.

    The class is for the mangling of private names.
    """
    *outer, name = like.co_qualname.split(".")
    classes = [a for a, b in zip(outer, [*outer[1:], name]) if "<locals>" not in (a, b)]
    owner = classes[-1] if classes and classes[-1].isidentifier() else "_"
    module = ast.parse(
        f"def outer({', '.join([HOOKS, *like.co_freevars])}):\n"
        f"    {'pass' if owner in like.co_freevars else f'global {owner}'}\n"
        f"    class {owner}: pass"
    )
    holder = next(node for node in ast.walk(module) if isinstance(node, ast.ClassDef))
    is_lambda = isinstance(definition, ast.Lambda)
    holder.body = [ast.Expr(definition) if is_lambda else definition]  # type: ignore[arg-type, list-item]
    flags = like.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, True)
    found = next(inner for inner in list(nested(code))[3:] if inner.co_name == like.co_name)
    return found.replace(co_qualname=like.co_qualname)
