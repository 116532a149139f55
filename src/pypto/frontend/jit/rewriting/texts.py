"""Finds the text that a function was compiled from.

A file may have been edited or deleted since it was imported. So files are saved early, and a text
counts as a function's source only if compiling it gives that very function's code.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy
import torch

from pypto.frontend.jit.rewriting.scopes import Definition
from pypto.ir.builder import PACKAGE_DIR

_LIBRARIES = (PACKAGE_DIR, *(os.path.dirname(m.__file__ or "") + os.sep for m in (numpy, torch)))
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")

_versions: dict[str, list[bytes]] = {}  # what each file has been seen to hold, the latest first
_imports: dict[str, object] = {}  # the spec of each module that was looked at; a reload renews it


def is_library(file: str) -> bool:
    """Whether the file belongs to Python, pypto, torch or NumPy, whose code is never rewritten."""
    return file.startswith(_LIBRARIES) or (file.startswith(_STANDARD) and "-packages" not in file)


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def save_nearby(kernel: FunctionType) -> None:
    """Saves the files of what the kernel names, and of new modules outside `site-packages`."""
    files = set()
    for name, module in sys.modules.copy().items():
        # A module that loads lazily would do so at any ordinary look at it.
        fields = object.__getattribute__(module, "__dict__") if _is(module, ModuleType) else {}
        if _imports.get(name) is not (spec := fields.get("__spec__")):
            _imports[name], file = spec, str(fields.get("__file__"))
            files |= {file} if "-packages" not in file else set()
    named: list[Any] = [
        kernel.__globals__.get(x) for code in nested(kernel.__code__) for x in code.co_names
    ]
    for cell in kernel.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable may have no value yet
            named.append(cell.cell_contents)
    files |= {x.__code__.co_filename for x in named if _is(x, FunctionType)}
    files |= {str(vars(x).get("__file__")) for x in named if _is(x, ModuleType)}
    for file in files:
        if file.endswith(".py") and not is_library(file):
            _save(file)


def definition(function: FunctionType) -> Definition | None:
    """The function's syntax tree, or None if no text at hand compiles to its code."""
    return next(
        filter(None, (_definition(text, function.__code__) for text in _texts(function))), None
    )


def _is(value: Any, kind: type) -> bool:
    """Unlike `isinstance`, this runs no code of a proxy."""
    return issubclass(type(value), kind)


def _save(file: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(file):
            with open(file, "rb") as stream:
                text = stream.read()
            _versions[file] = [text, *(x for x in _versions.get(file, ()) if x != text)]


def _texts(function: FunctionType) -> Iterator[str | bytes]:
    """The texts that the function may have come from."""
    file = function.__code__.co_filename
    yield from (saved := _versions.get(file, []))
    _save(file)
    yield from (text for text in _versions.get(file, ()) if text not in saved)
    # Notebooks, doctests and archives make their texts known through linecache.
    yield "".join(linecache.getlines(file, function.__globals__))
    if file == "<string>" and "-c" in sys.orig_argv[:-1]:
        yield sys.orig_argv[sys.orig_argv.index("-c") + 1]


def _definition(text: str | bytes, code: CodeType) -> Definition | None:
    flags = code.co_flags & __future__.annotations.compiler_flag
    by_pytest = any("@pytest_ar" in part.co_names for part in nested(code))
    statements, imports = _parse(text)
    for statement in statements:
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        if not first <= code.co_firstlineno <= (statement.end_lineno or first):
            continue
        # A call of `a.b()` compiles differently if the same unit imports `a`. A file is one unit,
        # but a notebook compiles each statement by itself.
        if any(code in _compiled((*x, statement), flags, by_pytest) for x in (imports, ())):
            return _choose(
                _definitions(statement).get((code.co_name, code.co_firstlineno), []), code
            )
    return None


@functools.lru_cache(maxsize=32)
def _parse(text: str | bytes) -> tuple[list[ast.stmt], tuple[ast.stmt, ...]]:
    """The text's statements, and the imports that bind its global names."""
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError):
        return [], ()
    return statements, tuple(_imports_in(statements))


def _imports_in(nodes: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from [node] if getattr(node, "module", "") != "__future__" else []
        elif not isinstance(node, ast.expr | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _imports_in(ast.iter_child_nodes(node))


@functools.lru_cache(maxsize=64)
def _compiled(statements: tuple[ast.stmt, ...], flags: int, by_pytest: bool) -> list[CodeType]:
    """The code objects that the statements give. Pytest compiles `assert` in a way of its own."""
    module = ast.Module(list(statements), [])
    if by_pytest and (pytest := sys.modules.get("_pytest.assertion.rewrite")):
        pytest.rewrite_asserts(module := copy.deepcopy(module), b"")
    try:
        return list(
            nested(compile(module, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True))
        )
    except SyntaxError:
        return []


@functools.lru_cache(maxsize=64)
def _definitions(statement: ast.stmt) -> dict[tuple[str, int], list[Definition]]:
    found: dict[tuple[str, int], list[Definition]] = {}
    for node in ast.walk(statement):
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
