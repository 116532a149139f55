"""Lets PyPTO's operations be called as torch's are. It only takes calls that PyPTO refuses."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from pypto.language import calls, ops, trace
from pypto.language.dtypes import DT_DOUBLE, DataType
from pypto.language.ops import operands as check
from pypto.language.pytorch import lookups, products, shapes, statistics, steps
from pypto.language.pytorch.arguments import as_view, axes, data_type, listed
from pypto.language.pytorch.methods import takes_tensor_first
from pypto.language.pytorch.registry import note, spelling
from pypto.language.tensor import Tensor

Function = Callable[..., Any]

# These functions take torch's keyword for a parameter. So does each first tensor, for `input`.
_RENAMED = [
    ("atan2", "other", "x"),
    ("bitwise_or", "other", "input2"),
    ("bitwise_xor", "other", "second"),
    ("matmul", "other", "mat2"),
    ("one_hot", "tensor", "input"),
    ("pow", "exponent", "other"),
    ("rms_norm", "weight", "gamma"),
    ("rms_norm", "eps", "epsilon"),
    ("scatter scatter_", "value", "src"),
    ("Tensor.fill_", "value", "other"),
    ("Tensor.permute", "dims", "perm"),
    ("Tensor.where", "other", "y"),
]


def _form(
    names: str, label: str, applies: Callable[..., object], keywords: Iterable[str] = ()
) -> Callable[[Function], Function]:
    """Has a function take the calls that `applies` picks. It gets PyPTO's own function first.

    A later form sees a call before an earlier one does.
    """

    def register(form: Function) -> Function:
        def translation(name: str) -> Function:
            def call(native: Function, /, *args: Any, **kwargs: Any) -> Any:
                if not applies(*args, **kwargs):
                    return native(*args, **kwargs)
                with spelling(label.format(name)):
                    return form(native, *args, **kwargs)

            return call

        for name in names.split():
            calls.translate(name, translation(name), keywords)
        return form

    return register


def _is_open(input: object = None, dim: object = None, *_: object, **more: object) -> bool:
    """PyPTO's own function has the better words for an unknown keyword."""
    is_known = more.keys() <= {"keepdim", "propagate_nan"}
    return is_known and check.is_tensor(input) and (dim is None or check.is_sequence(dim))


@_form("sum prod amax amin", "{} along several axes", _is_open)
def _reduce(
    native: Function, input: Tensor, dim: Any = None, keepdim: bool = False, *rest: Any, **more: Any
) -> Tensor:
    over = axes(native.__name__, dim, input.dim)
    for axis in over:
        input = native(input, axis, True, *rest, **more)
    return input if keepdim else check.result(check.held("", input).squeeze(*over), input.dtype)


@_form("Tensor.argmax Tensor.argmin", "{} of all elements", _is_open)
@_form(
    "argmax argmin",
    "{} of all elements",
    lambda input=None, dim=-1, *_, **more: _is_open(input, dim, **more),
)
def _locate(
    native: Function, input: Tensor, dim: None = None, keepdim: bool = False, **more: Any
) -> Any:
    place = native(shapes.flatten(input), 0 if dim is None else dim, **more)
    return place.reshape([1] * input.dim) if keepdim else place


def _has(keyword: str) -> Callable[..., bool]:
    return lambda *_, **kwargs: keyword in kwargs


@_form("sum prod cumsum cumprod softmax mean log_softmax", "{}(dtype=)", _has("dtype"), ["dtype"])
def _in_dtype(native: Function, input: Tensor, *args: Any, dtype: Any, **kwargs: Any) -> Any:
    if dtype is None:
        return native(input, *args, **kwargs)
    return native(check.tensor(native.__name__, input).to(dtype), *args, **kwargs).to(dtype)


@_form("arange", "{}(dtype=)", _has("dtype"), ["dtype"])
def _arange(native: Function, *args: Any, dtype: Any, **kwargs: Any) -> Any:
    numbers = native(*args, **kwargs)
    if dtype is None:
        return numbers
    if data_type("arange", dtype) is DT_DOUBLE and numbers.is_floating_point():
        start, step = args[0] if args[1:] else 0, args[2] if args[2:] else 1
        return native(numbers.shape[0]).double() * step + start
    return numbers.to(dtype)


@_form("var Tensor.var std", "{}(unbiased=)", _has("unbiased"), ["unbiased"])
def _unbiased(native: Function, *args: Any, unbiased: bool, **kwargs: Any) -> Any:
    return native(*args, correction=int(unbiased), **kwargs)


@_form("topk Tensor.topk", "{}(sorted=)", _has("sorted"), ["sorted"])
def _sorted(native: Function, *args: Any, sorted: bool, **kwargs: Any) -> Any:
    return native(*args, **kwargs)


@_form("div Tensor.div", "{}(rounding_mode=)", _has("rounding_mode"), ["rounding_mode"])
def _rounded(native: Function, input: Any, other: Any, *, rounding_mode: str | None) -> Any:
    if rounding_mode is None:
        return native(input, other)
    if rounding_mode not in ("floor", "trunc"):
        raise check.value_error(f"div: rounding_mode is 'floor' or 'trunc', not {rounding_mode!r}")
    if check.tensor("div", input).is_floating_point():
        return (ops.floor if rounding_mode == "floor" else ops.trunc)(native(input, other))
    return ops.floor_div(
        input if rounding_mode == "floor" else input - ops.fmod(input, other), other
    )


def _lacks_dtype(*args: object, **kwargs: object) -> bool:
    return len(args) + len(kwargs.keys() & {"input", "mat2"}) == 2 and "out_dtype" not in kwargs


@_form("matmul", "{} without out_dtype", _lacks_dtype)
def _matmul(native: Function, input: Tensor, mat2: Tensor, **options: Any) -> Any:
    dtype = products.implied_dtype("matmul", mat2)
    if options:
        return native(input, mat2, dtype, **options)
    return products.product("matmul", input, mat2, dtype)


def _is_size(x: object) -> bool:
    return check.is_scalar(x) and not isinstance(x, float)


def _are_sizes(_: object = None, /, *sizes: object, **kwargs: object) -> bool:
    return bool(sizes) and all(map(_is_size, sizes)) and not kwargs


def _is_shape(_: object = None, /, *args: object, **kwargs: object) -> bool:
    return len(args) == 1 and check.is_sequence(args[0]) and not kwargs


@_form("Tensor.view Tensor.reshape", "{} with sizes one by one", _are_sizes)
@_form("Tensor.view", "{} without offsets", _is_shape)
def _reshape(native: Function, input: Tensor, *sizes: Any) -> Tensor:
    return shapes.reshaped(native.__name__, input, listed(sizes))


@_form("Tensor.permute", "{} with axes one by one", _are_sizes)
def _permute(native: Function, input: Tensor, *dims: int) -> Any:
    return as_view("permute", native(input, dims))


def _is_dtype(_: object = None, /, *args: object, **kwargs: object) -> bool:
    return len(args) == 1 and isinstance(args[0], DataType) and not kwargs


@_form("Tensor.view", "{} with a dtype first", _is_dtype)
def _reinterpret(native: Function, input: Tensor, dtype: DataType) -> Any:
    return as_view("view", native(input, dtype=dtype))


def _has_torch_dtype(*args: object, **kwargs: object) -> bool:
    return any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))


@_form("cast full zeros ones matmul view Tensor.view", "{} with a torch.dtype", _has_torch_dtype)
def _our_dtypes(native: Function, *args: Any, **kwargs: Any) -> Any:
    def ours(x: object) -> object:
        return data_type(native.__name__, x) if isinstance(x, torch.dtype) else x

    return native(*map(ours, args), **{key: ours(x) for key, x in kwargs.items()})


def _items(key: object) -> tuple[object, ...]:
    return key if isinstance(key, tuple) else (key,)


def _has_step(tensor: Tensor, key: object, *_: object) -> bool:
    """Outside the jit form a step is an error, as in PyPTO."""
    given = [x for x in _items(key) if isinstance(x, slice) and x.step is not None]
    is_extended = bool(given) and trace.current().takes_whole_tensors
    return is_extended and any(steps.step_of(item) > 1 for item in given)


@_form("read", "a slice with a step", _has_step)
def _read_with_steps(read: Function, tensor: Tensor, key: Any) -> Tensor:
    return as_view("a slice with a step", steps.read(tensor, key))


@_form("write", "a slice with a step", _has_step)
def _write_with_steps(write: Function, tensor: Tensor, key: Any, value: Any) -> None:
    steps.write(tensor, key, value)


@_form("read", "None in a subscript", lambda _, key: any(x is None for x in _items(key)))
def _with_new_axes(read: Function, tensor: Tensor, key: Any) -> Tensor:
    items = _items(key)
    rest = tuple(item for item in items if item is not None)
    if not check.is_tensor(result := tensor[rest]):
        raise check.type_error("a single element takes no new axis; use a slice of length 1")
    axis, skipped = 0, tensor.dim - len(rest) + 1
    for item in items:
        result = result.unsqueeze(axis) if item is None else result
        axis += skipped if item is ... else item is None or isinstance(item, slice)
    return as_view("a subscript", result)


def _has_tensor(_: Tensor, key: object, *__: object) -> bool:
    return any(map(check.is_tensor, _items(key)))


@_form("read", "a tensor as a subscript", _has_tensor)
def _look_up(read: Function, tensor: Tensor, key: Any) -> Tensor:
    return lookups.read(tensor, key)


@_form("write", "a tensor as a subscript", _has_tensor)
def _put(write: Function, tensor: Tensor, key: Any, value: Any) -> None:
    lookups.write(tensor, key, value)


def _marking_views(name: str) -> Function:
    """Torch's methods that work in place refuse what would be a view there, and is a copy here."""

    def call(native: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = native(*args, **kwargs)
        is_new = check.is_tensor(result) and not any(result is x for x in args)
        if is_new and not kwargs.get("inplace"):
            result._view_by = name
        return result

    return call


def _rename(name: str, keyword: str, parameter: str) -> None:
    """A keyword that an older release has stays a sign of that."""
    if keyword != parameter and keyword not in calls.keywords(name):
        calls.rename(name, keyword, parameter, lambda: note(f"{name}({keyword}=)"))


for _name in "view", "reshape", "unsqueeze", "transpose", "permute":
    calls.translate(_name, _marking_views(_name))
calls.translate("read", _marking_views("a subscript"))
for _names, _keyword, _parameter in _RENAMED:
    for _name in _names.split():
        _rename(_name, _keyword, _parameter)
for _name in ops.NAMES:
    if takes_tensor_first(_function := getattr(ops, _name)) and _name != "where":
        _rename(_name, "input", next(iter(_function.__annotations__)))


def _has_shape(_: object = None, shape: object = None, *__: object, **kwargs: object) -> bool:
    return _is_size(shape) or check.is_sequence(shape) or "normalized_shape" in kwargs


@_form("rms_norm", "{} with a normalized_shape", _has_shape, ["normalized_shape"])
def _rms_norm(native: Function, *args: Any, **kwargs: Any) -> Tensor:
    return statistics.rms_norm_of_torch(*args, **kwargs)
