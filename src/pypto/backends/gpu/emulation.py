"""Runs kernels on host memory, with Triton's interpreter.

The source is the one that a GPU gets. Here `libdevice` and a few functions of `tl` stand for what
the interpreter lacks, gets wrong (BF16, and loops under NumPy 2.4) or does an element at a time.
"""

import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

from pypto.backends.gpu import toolchain
from pypto.backends.gpu.kernel import Kernel
from pypto.ir import primitives
from pypto.ir.types import Array, Type

_lock = threading.Lock()  # the interpreter patches Triton while it runs


def _array(x: Any) -> Array:
    data: Array = x.handle.data
    return data.view(Type.BF16.numpy).astype(np.float32) if x.dtype == tl.bfloat16 else data


def _tensor(data: Any, dtype: Any, shape: Any) -> Any:
    """A scalar is held as an array of one element."""
    handle = TensorHandle(np.atleast_1d(data), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(shape)) if len(shape) else dtype)


def _ufunc(combine: Callable[..., Any]) -> np.ufunc:
    ufuncs = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
    return ufuncs[combine.__name__.removeprefix("combine_")]


def _accumulator(x: Array, combine: Callable[..., Any]) -> Any:
    """A GPU adds a block as a tree. NumPy adds in order, and needs F64 to be as accurate."""
    return np.float64 if x.dtype == np.float32 and _ufunc(combine) is np.add else x.dtype


class _Language:
    def __getattr__(self, name: str) -> Any:
        return getattr(tl, name)

    def range(self, stop: Any, num_stages: int = 0) -> Iterator[Any]:
        for i in range(stop if isinstance(stop, int) else stop.handle.data.item()):
            yield _tensor(np.int64(i), tl.int64, ())

    def multiple_of(self, x: Any, divisor: int) -> Any:
        return x

    def inline_asm_elementwise(self, text: str, constraints: str, args: Any, *_: Any) -> Any:
        """The only such text is a copy."""
        return args[0]

    def cast(self, x: Any, dtype: Any) -> Any:
        if dtype == tl.bfloat16:
            return _tensor(_array(x).astype(Type.BF16.numpy).view(np.uint16), dtype, x.shape)
        return _tensor(_array(x), dtype, x.shape) if x.dtype == tl.bfloat16 else x.to(dtype)

    def dot(self, a: Any, b: Any, total: Any, **options: Any) -> Any:
        if a.dtype == tl.bfloat16:
            a, b = self.cast(a, tl.float32), self.cast(b, tl.float32)
        return tl.dot(a, b, total, **options)

    def reduce(self, x: Any, axis: int, combine: Callable[..., Any]) -> Any:
        data = _array(x)
        result = _ufunc(combine).reduce(data, axis, _accumulator(data, combine)).astype(data.dtype)
        return _tensor(result, x.dtype, result.shape)

    def associative_scan(self, x: Any, axis: int, combine: Callable[..., Any]) -> Any:
        data = _array(x)
        result = _ufunc(combine).accumulate(data, axis, _accumulator(data, combine))
        return _tensor(result.astype(data.dtype), x.dtype, x.shape)


class _Library:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*operands: Any) -> Any:
            evaluate = primitives.PRIMITIVES[name.removesuffix("_rn")].evaluate
            result = evaluate(*map(_array, operands))
            shape = result.shape if any(len(x.shape) for x in operands) else ()
            return _tensor(result, operands[0].dtype, shape)

        return call


def _binary_op(a: Any, b: Any, op: Callable[..., Array]) -> Any:
    """The interpreter's own labels a comparison with the type of its operands."""
    result = op(a.data, b.data)
    return TensorHandle(result, tl.int1 if result.dtype == np.bool_ else a.dtype.scalar)


def load(kernel: Kernel) -> toolchain.Launch:
    names = {"triton": SimpleNamespace(jit=lambda f: f), "tl": _Language(), "libdevice": _Library()}
    # The interpreter looks for the real language among a kernel's globals.
    function = InterpretedFunction(toolchain.define(kernel.code, {**names, "language": tl}))

    def launch(programs: int, *arguments: int) -> None:
        mended = mock.patch.object(interpreter_builder, "binary_op", _binary_op)
        with _lock, mended, np.errstate(all="ignore"):
            function[(programs,)](*arguments)

    return launch
