"""Looking at values while a kernel runs, and naming the results that it should give."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pypto._switches import output_folder
from pypto.error import PyptoRtError, VerifyError
from pypto.ir.types import Array
from pypto.language import dtypes, options, trace
from pypto.language.calls import public
from pypto.language.dtypes import DataType
from pypto.language.ops import operands as check
from pypto.language.symbolic import SymbolicScalar, SymInt
from pypto.language.tensor import Tensor
from pypto.language.views import NIBBLES

__all__ = ["pass_verify_print", "pass_verify_save", "set_verify_golden_data"]

Goldens = Sequence[torch.Tensor | None]

_pending: list[Goldens] = []


@public
def set_verify_golden_data(
    in_out_tensors: Sequence[Any] | None = None, goldens: Sequence[Any] | None = None
) -> None:
    """Gives the final value of each tensor parameter of the next kernel, or None to skip one.

    With `enable_pass_verify`, a mismatch is logged in `verify/interpreter.log` of the run's folder.
    """
    tensors = [
        x._torch if isinstance(x, Tensor) and x._torch is not None else x for x in goldens or ()
    ]
    for golden in tensors:
        if golden is not None and not (isinstance(golden, torch.Tensor) and golden.is_cpu):
            found = golden.device if isinstance(golden, torch.Tensor) else type(golden).__name__
            raise PyptoRtError(TypeError(f"a golden must be a CPU tensor or None, not {found}"))
    _pending[:] = [tensors] if tensors else []


def take_goldens() -> Goldens:
    return _pending.pop() if _pending else ()


def _on_host(
    cond: SymInt,
    tensors: Sequence[Tensor],
    scalars: Sequence[SymInt],
    action: Callable[[list[torch.Tensor], Sequence[int]], None],
) -> None:
    if not options.option("verify", "enable_pass_verify"):
        return
    types = [tensor.dtype for tensor in tensors]
    tiles, values = [tensor._tile() for tensor in tensors], [trace.integer(x) for x in scalars]
    builder = trace.builder()
    with trace.current().when(trace.integer(cond)):
        builder.host_call(lambda xs, ns: action(list(map(_as_torch, xs, types)), ns), tiles, values)


def _as_torch(array: Array, dtype: DataType) -> torch.Tensor:
    is_code = dtype in NIBBLES or dtype is DataType.DT_FP8
    raw = torch.from_numpy(np.array(array).reshape(-1).view(np.uint8))
    kind = torch.uint8 if is_code else dtypes.to_torch_dtype(dtype)
    return (
        raw.view(kind).reshape(array.shape) if array.size else torch.empty(array.shape, dtype=kind)
    )


@public
def pass_verify_print(*values: object, cond: SymInt = 1) -> None:
    """Prints tensors, scalars and text at run time, if verification is on and `cond` is not 0."""
    tensors = [x for x in values if isinstance(x, Tensor)]
    scalars = [x for x in values if isinstance(x, SymbolicScalar)]
    parts = [type(x) if isinstance(x, Tensor | SymbolicScalar) else str(x) for x in values]

    def show(arrays: list[torch.Tensor], numbers: Sequence[int]) -> None:
        tensor, number = iter(arrays), iter(numbers)
        print(
            *(p if isinstance(p, str) else next(tensor if p is Tensor else number) for p in parts)
        )

    _on_host(cond, tensors, scalars, show)


def pass_verify_save(tensor: Tensor, fname: str, cond: SymInt = 1, **scalars: SymInt) -> None:
    """Saves a tensor for `torch.load` at run time, if verification is on and `cond` is not 0.

    `$name` in `fname` stands for the scalar of that keyword. The file goes into
    `pass_verify_save_tensor_dir`, or else into `tensor` in the run's folder.
    """
    names = "|".join(map(re.escape, sorted(scalars, key=len, reverse=True))) or "(?!)"
    field = re.compile(rf"\$({names})")
    if missing := re.search(r"\$\w+", field.sub("", str(fname))):
        raise VerifyError(KeyError(f"no keyword gives {missing[0]} of the file name {fname!r}"))
    folder = options.option("verify", "pass_verify_save_tensor_dir")

    def save(arrays: list[torch.Tensor], numbers: Sequence[int]) -> None:
        known = dict(zip(scalars, map(str, numbers)))
        name = field.sub(lambda match: known[match[1]], str(fname))
        path = Path(folder or Path(output_folder(), "tensor"), name)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(arrays[0], path)

    _on_host(cond, [check.tensor("pass_verify_save", tensor)], list(scalars.values()), save)
