"""A call that a kernel makes to the language, as the rules see it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pypto._locks import cached_property
from pypto.language.tensor import Tensor
from pypto.tools.checker.sites import Site

_signature = functools.cache(inspect.signature)


@dataclass
class Call:
    op: str
    arguments: dict[str, Any]  # by name, with the defaults
    result: Any
    site: Site

    @staticmethod
    def of(function: Callable[..., Any], args: Any, kwargs: Any, result: Any, site: Site) -> Call:
        bound = _signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        return Call(function.__name__, bound.arguments, result, site)

    def __getitem__(self, position: int) -> Any:
        return list(self.arguments.values())[position]

    @cached_property
    def operands(self) -> list[Tensor]:
        return list(tensors_in(self.arguments))

    @cached_property
    def results(self) -> list[Tensor]:
        return list(tensors_in(self.result))

    @property
    def target(self) -> Tensor | None:
        """The tensor that the call changes, if any."""
        if self.op == "assemble":
            return self.arguments["named"].get("dst") or self.operands[-1]
        if self.op in ("move", "atomic_add"):
            return self.operands[-1]
        return self.operands[0] if self.op.endswith(("_", "__ub")) else None


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
