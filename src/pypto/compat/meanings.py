"""The lines whose meaning differs between releases, and what each becomes where it departs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

from pypto.compat import dialect
from pypto.compat.dialect import Difference
from pypto.compat.releases import FROM_0_3_0, TO_0_1_1, TO_0_2_0, TO_9_1_0
from pypto.ir import tile as ir
from pypto.ir.builder import user_position
from pypto.language import indexing, observing, trace
from pypto.language.calls import translate
from pypto.language.control import Form, Index, Iterations
from pypto.language.dtypes import DataType
from pypto.language.enums import SaturationMode
from pypto.language.observing import shown
from pypto.language.ops import operands as check
from pypto.language.ops.conversion import limits
from pypto.language.ops.reductions import normalised
from pypto.language.tensor import Tensor

Function = Callable[..., Any]

UNCARRIED = Difference(
    TO_9_1_0,
    "each iteration of this loop starts from the old values of the variables that it assigns",
    "write `acc[:] = ...` to carry a tensor, or give the new value another name",
)
_CLAMPED_CAST = Difference(
    TO_0_1_1,
    "this cast clamps what is out of range",
    "clip the values first, or give satmode=pypto.SaturationMode.ON or OFF",
)
_EPSILON_AFTER_ROOT = Difference(
    TO_0_1_1,
    "rms_norm adds epsilon after the root",
    "write the formula with pypto.sum and pypto.sqrt",
)
_CLAMPED_SLICE = Difference(
    FROM_0_3_0,
    "this slice is cut off at the end of its axis",
    "write pypto.view with the shape that is meant",
)
UNSCALED_FACTOR = Difference(
    TO_9_1_0,
    "the `k` of loop_unroll is the factor, and not the factor times the step",
    "use a step of 1, and multiply the index",
)
_INTACT_INPUT = Difference(
    TO_0_2_0,
    "this reads the input of an earlier index_add as it was before",
    "use index_add_ to update the input, or give index_add a clone of it",
    refusal="this reads the input of an earlier index_add, which Ascend overwrites",
)

_INTEGERS = check.INTEGERS | {DataType.DT_INT4}
_ALWAYS_CLAMPED = DataType.DT_INT32, DataType.DT_INT64  # as the targets of floats


def _cast(cast: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("input", "dtype", "mode", "satmode"), args)) | kwargs
    input, dtype = given.get("input"), given.get("dtype")
    is_open = isinstance(input, Tensor) and "satmode" not in given and _may_wrap(input.dtype, dtype)
    if is_open and dialect.current().departs(_CLAMPED_CAST):
        kwargs["satmode"] = SaturationMode.ON
    return cast(*args, **kwargs)


def _may_wrap(source: DataType, target: Any) -> bool:
    if not (isinstance(target, DataType) and target in _INTEGERS and source in check.ANY):
        return False
    (low, high), (least, most) = limits(source), limits(target)
    is_clamped = source in check.FRACTIONAL and target in _ALWAYS_CLAMPED
    return (low < least or high > most) and not is_clamped


@shown
def rms_norm(input: Tensor, gamma: Tensor | None = None, epsilon: float = 1e-6) -> Tensor:
    floor = check.real("rms_norm", epsilon)
    return normalised(input, gamma, lambda mean: mean.map("sqrt") + floor)


def _rms_norm(modern: Function, /, *args: Any, **kwargs: Any) -> Any:
    departs = dialect.current().departs(_EPSILON_AFTER_ROOT)
    return (rms_norm if departs else modern)(*args, **kwargs)


def _subscript(read: Function, /, tensor: Tensor, key: Any) -> Any:
    keys = key if isinstance(key, tuple) else (key,)
    if any(map(_has_int_bounds, keys)):
        pairs = list(zip(indexing.per_axis(tensor, key), tensor.shape))
        if any(_overhangs(*x) for x in pairs) and dialect.current().departs(_CLAMPED_SLICE):
            key = tuple(_clamped(x, size) if _overhangs(x, size) else x for x, size in pairs)
    return read(tensor, key)


def _has_int_bounds(item: object) -> bool:
    kinds = (
        [type(x) for x in (item.start, item.stop) if x is not None] if type(item) is slice else []
    )
    return bool(kinds) and all(issubclass(kind, Integral) for kind in kinds)


def _overhangs(item: Any, size: object) -> bool:
    if not (isinstance(size, int) and _has_int_bounds(item)):
        return False
    return any(abs(bound) > size for bound in (item.start, item.stop) if bound is not None)


def _clamped(item: slice, size: int) -> slice:
    start, stop, _ = slice(item.start, item.stop).indices(size)
    return slice(start, max(start, stop), item.step)


def _loop_unroll(loop_unroll: Function, /, *args: Any, **kwargs: Any) -> Any:
    position = user_position()

    def chunks(items: Iterator[tuple[Index, Any]]) -> Iterator[tuple[Index, Any]]:
        for index, length in items:
            factor = index._loop.chunk.factor
            differs = not isinstance(length, int) or length != factor
            departs = differs and dialect.current().departs(UNSCALED_FACTOR, position)
            yield index, factor if departs else length

    loop: Iterations[tuple[Index, Any]] = loop_unroll(*args, **kwargs)
    return loop.through(chunks)


def _index_add(index_add: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Watches the input for reads that can only come after this call."""
    result, now = index_add(*args, **kwargs), trace.current()
    block, cell = now.block, (args[0] if args else kwargs["input"])._handle.cell

    def on_read() -> None:
        if block.encloses(now.block) and not now.revisited:
            dialect.current().departs(_INTACT_INPUT)

    cell.on_read = cell.on_read or on_read
    return result


def _parallel_by_release(loop: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Up to 0.2.0 `parallel` promises nothing. Only the end of a trace shows the release."""
    iterations = loop(*args, **kwargs)
    # The checker runs every loop in order, and needs the marks to tell of races.
    if kwargs.get("parallel") and not (observing.observer and observing.observer.interprets):
        now = trace.current()
        assert isinstance(now, Form)
        now.final_checks.append(functools.partial(_withdraw_promises, now, dialect.current()))
    return iterations


def _withdraw_promises(now: Form, found: dialect.Dialect) -> None:
    if any(TO_0_2_0.has(feature.releases.last) for feature in found.evidence):
        for nodes in now.builder.root.nodes, *now.late.values():
            for node in ir.walk(nodes):
                if isinstance(node, ir.For) and node.index in now.counted:
                    node.parallel = False


translate("cast", _cast)
translate("rms_norm", _rms_norm)
translate("read", _subscript)
translate("loop_unroll", _loop_unroll)
translate("index_add", _index_add)
translate("loop", _parallel_by_release)
translate("loop_unroll", _parallel_by_release)
