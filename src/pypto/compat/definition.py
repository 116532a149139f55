"""A function under `jit`, with all that its decorator and its text say about its release."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from pypto.compat import dialect, options, results, translation, wrappers
from pypto.compat.releases import ONLY_0_1_1, TO_0_1_1, TO_0_2_0, TO_HEAD, Feature
from pypto.error import FeError, suggestion
from pypto.frontend.jit.rewriting import source
from pypto.frontend.signature import Signature
from pypto.ir.builder import user_position
from pypto.ir.tile import Position

# The keywords of `jit` that head lacks. `infer_controlflow_shape` only tunes a cache on Ascend.
_OLDER_KEYWORDS = {"infer_controlflow_shape": TO_0_2_0, "use_cache": TO_0_2_0}
_OLD_PARSER = Feature("jit(new_ir=False)", TO_HEAD)
_RETURN_ANNOTATION = Feature("a return annotation with shapes", ONLY_0_1_1)
_WRAPPERS = Feature("pypto.jit on results of from_torch", TO_0_1_1)

_numbers = itertools.count(1)


@dataclass(frozen=True)
class Decorator:
    """The arguments of `jit`. It has the option dicts themselves, which programs go on changing."""

    groups: Mapping[str, Mapping[str, Any]]
    new_ir: bool = True
    older: Mapping[str, Any] = field(default_factory=dict)  # keywords that head lacks
    position: Position | None = field(default_factory=user_position)

    def check(self, known: Sequence[str]) -> None:
        """`known` are the other keywords of `jit`."""
        for keyword in self.older.keys() - _OLDER_KEYWORDS:
            advice = suggestion(keyword, [*known, *_OLDER_KEYWORDS])
            raise TypeError(f"jit() got an unexpected keyword argument {keyword!r}{advice}")

    @property
    def features(self) -> list[Feature]:
        older = [Feature(f"jit({keyword}=)", _OLDER_KEYWORDS[keyword]) for keyword in self.older]
        return older + [_OLD_PARSER] * (not self.new_ir)


class Binding(NamedTuple):
    """The arguments of one call, and the signature that says which of them are tensors."""

    signature: Signature
    bound: inspect.BoundArguments
    is_old_jit: bool = False

    @property
    def constants(self) -> dict[str, Any]:
        return {k: x for k, x in self.bound.arguments.items() if k not in self.signature.tensors}


class Definition:
    """It is made as the function is decorated, while its file and its callers are at hand."""

    def __init__(self, function: Callable[..., Any], decorator: Decorator) -> None:
        if not callable(function):
            text = f"jit takes a function, and options by keyword; got {function!r}"
            raise FeError(TypeError(text))
        self.function, self.decorator = function, decorator
        self.signature = Signature(function)
        self.results = results.declared(self.signature.returns)
        self.enclosing: dict[str, Any] = {}  # variables that it reads, and then assigns as its own
        self._number = 0 if decorator.older.get("use_cache", True) else next(_numbers)
        body = inspect.unwrap(function)
        if isinstance(body, FunctionType) and (found := source.prepare(body)):
            names = translation.outer_names(found)
            self.enclosing = translation.enclosing_values(found.original, names)

    def scope(self) -> options.Scope:
        """The scope of the decorator's options."""
        return options.scope(self.decorator.groups, self.decorator.position)

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], is_tensor: Callable[[object], bool]
    ) -> Binding:
        signature = self.signature
        if is_old_jit := wrappers.takes_old_path(signature, args):
            signature = wrappers.old_signature(signature, args)
        bound = signature.bind(args, kwargs)
        wrappers.refuse_strays(signature, bound.arguments, is_old_jit)
        if not is_old_jit:
            # The older parser has an error of its own for `*args`.
            signature.check_constants(bound, is_tensor, unpacks=self.decorator.new_ir)
            signature = signature.without_absent(bound.arguments)
        return Binding(wrappers.with_dynamic_axes(signature, bound.arguments), bound, is_old_jit)

    def features(self, binding: Binding) -> list[Feature]:
        """Those that are evident before the kernel is traced, besides its options."""
        form = [_WRAPPERS] if binding.is_old_jit else [_RETURN_ANNOTATION] * bool(self.results)
        return form + self.decorator.features

    def note_inlined(self) -> None:
        """A kernel that calls this one uses what it does, so its lines keep their meaning."""
        if self.results:
            dialect.current().note(_RETURN_ANNOTATION, self.decorator.position)

    def key(self, binding: Binding) -> list[object]:
        """What a trace depends on, besides its tensors, its options and its guards."""
        function = self.function
        # The kernels of a factory have one code object, so guards decide what they share.
        body = id(getattr(function, "__code__", function)), getattr(function, "__name__", "")
        names = [*self.enclosing, *binding.constants]
        described = binding.signature.tensors, self.results
        return [body, self._number, self.features(binding), described, names]

    @property
    def roots(self) -> list[object]:
        """Where the paths of guards begin, besides the constant arguments."""
        return [self.function, *self.enclosing.values()]
