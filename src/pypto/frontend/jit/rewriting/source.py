"""Finds the source of a function, and compiles its rewritten form."""

from __future__ import annotations
import __future__

import ast
import copy
import pickle
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import cast
from weakref import WeakValueDictionary

from pypto import _locks
from pypto._locks import cached_property
from pypto.frontend.jit.rewriting import texts
from pypto.frontend.jit.rewriting.rewrite import HOOKS, rewrite
from pypto.frontend.jit.rewriting.scopes import Definition
from pypto.frontend.jit.rewriting.texts import is_library as is_library
from pypto.frontend.jit.rewriting.texts import nested as nested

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


def prepare(kernel: FunctionType) -> Source | None:
    """Rewrites a kernel as it is defined, and saves the files in which its helpers may be.

    They are not known until the first call, and by then their files may have been edited.
    """
    with _parsing:
        if id(kernel.__code__) not in _sources:
            texts.save_nearby(kernel)
        if found := find(kernel):
            _ = found.rewritten
    return found


def find(function: FunctionType) -> Source | None:
    """The function's source, or None if no text at hand compiles to its code."""
    code = function.__code__
    with _parsing:
        if (entry := _sources.pop(id(code), None)) is None:
            definition = texts.definition(function)
            entry = code, Source(definition, code) if definition else None
        _sources[id(code)] = entry  # the latest used comes last
        if len(_sources) > _KEPT_SOURCES:
            _sources.pop(next(iter(_sources)), None)
    return entry[1]


def _bare(definition: Definition) -> Definition:
    """A copy without the parts that were evaluated when the function was made."""
    arguments = copy.copy(definition.args)
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    bare = copy.copy(definition)
    bare.args = arguments
    if not isinstance(bare, ast.Lambda):
        bare.decorator_list, bare.returns = [], None
    # This is several times faster than `deepcopy`.
    bare = cast("Definition", pickle.loads(pickle.dumps(bare)))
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
