"""A test case with the comparisons of the real package."""

from __future__ import annotations

import math
import numbers
import os
import random
import unittest
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import expecttest
import numpy as np
import torch

from torch_npu import _missing
from torch_npu.testing.common_utils import set_npu_device

_COMPARABLE = {
    *("bool", "float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16"),
}


def run_tests() -> None:
    unittest.main()


class TestCase(expecttest.TestCase):
    precision = 1e-5
    exact_dtype = False
    npu_device: str

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        torch.manual_seed(seed := int(os.environ.get("SEED", "666")))
        random.seed(seed)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Fails if more than the fraction `prec` of the elements is off by more than `prec`, both
        absolutely and relatively. 16-bit floats use `prec16`."""
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            for a, b in zip(x, y):
                self.assertRtolEqual(a, b, prec, prec16, auto_trans_dtype, message)
            return
        if isinstance(x, torch.Tensor) and isinstance(y, Sequence):
            y = torch.tensor(y, dtype=x.dtype)
        elif isinstance(x, Sequence) and isinstance(y, torch.Tensor):
            x = torch.tensor(x, dtype=y.dtype)
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            x, y = x.detach().cpu(), y.detach().cpu()
            x = x.to(y.dtype) if auto_trans_dtype else x
            if torch.bfloat16 in (x.dtype, y.dtype):
                self._check_alike(x, y, message)
                is_close = torch.allclose(x, y, rtol=prec16, atol=prec16)
                self._check(is_close, f"the tensors differ by up to {_largest(x, y)}", message)
                return
        x, y = (np.asarray(v.detach().cpu() if torch.is_tensor(v) else v) for v in (x, y))
        self._check_alike(x, y, message)
        self._check(x.dtype.name in _COMPARABLE, f"cannot compare {x.dtype}", message)
        if x.dtype == bool:
            self._check((x == y).all(), f"{(x != y).sum()} elements differ", message)
            return
        self._check((np.isnan(x) == np.isnan(y)).all(), "NaN is at different places", message)
        bound, tiny = (prec16, 6e-8) if x.dtype == np.float16 else (prec, 1e-9)
        with np.errstate(all="ignore"):
            distance = np.where((x == y) | np.isnan(x), 0, np.abs(y - x))
            relative = distance / (np.maximum(np.abs(x), np.abs(y)) + tiny)
        off = min(int(((distance != 0) & ~(d <= bound)).sum()) for d in (distance, relative))
        text = f"{off} of {x.size} elements differ by more than {bound}"
        self._check(off <= x.size * bound, text, message)

    def assertEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
        msg: str = "",
    ) -> None:
        """Compares tensors, numbers and containers of them, with the absolute tolerance `prec`."""
        message = prec if isinstance(prec, str) else message or msg
        prec = self.precision if prec is None or isinstance(prec, str) else prec
        settings = prec, message, allow_inf, exact_dtype
        x, y = (torch.tensor(v) if _is_numeric_array(v) else v for v in (x, y))
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            if self.exact_dtype if exact_dtype is None else exact_dtype:
                self._check(x.dtype == y.dtype, f"dtypes {x.dtype} and {y.dtype}", message)
            self._check_tensors(x.detach().cpu(), y.detach().cpu(), prec, message, allow_inf)
        elif isinstance(x, torch.Tensor) and isinstance(y, numbers.Number):
            self.assertEqual(x.item(), y, *settings)
        elif isinstance(x, numbers.Number) and isinstance(y, torch.Tensor):
            self.assertEqual(x, y.item(), *settings)
        elif isinstance(x, numbers.Complex) and isinstance(y, numbers.Complex):
            if math.inf in (abs(x), abs(y)):
                self._check(allow_inf and x == y, f"{x} and {y} are not both finite", message)
            else:
                self._check(abs(x - y) <= prec, f"{x} and {y} differ by over {prec}", message)  # type: ignore[operator]
        elif isinstance(x, Mapping) and isinstance(y, Mapping):
            super().assertEqual(set(x), set(y), message or None)
            self.assertEqual([x[key] for key in x], [y[key] for key in x], *settings)
        elif all(isinstance(v, Iterable) and not isinstance(v, (str, bytes, Set)) for v in (x, y)):
            x, y = list(x), list(y)
            self._check(len(x) == len(y), f"lengths {len(x)} and {len(y)}", message)
            for a, b in zip(x, y):
                self.assertEqual(a, b, *settings)
        else:
            super().assertEqual(x, y, message or None)

    def assertNotEqual(
        self, x: Any, y: Any, prec: float | str | None = None, message: str = ""
    ) -> None:
        with self.assertRaises(AssertionError, msg=prec if isinstance(prec, str) else message):
            self.assertEqual(x, y, prec, allow_inf=True)

    def _check_tensors(
        self, x: torch.Tensor, y: torch.Tensor, prec: float, message: str, allow_inf: bool
    ) -> None:
        y = y.to(x.dtype)
        self._check_alike(x, y, message)
        if not (x.is_floating_point() or x.is_complex()):
            x, y = x.long(), y.long()
        elif x.element_size() < 4:
            x, y = x.float(), y.float()
        self._check(torch.equal(x.isnan(), y.isnan()), "NaN is at different places", message)
        compared = ~(x.isnan() | (x.isinf() & (x == y) & allow_inf))
        error = _largest(x[compared], y[compared])
        self._check(error <= prec, f"the tensors differ by up to {error}, not {prec}", message)

    def _check_alike(self, x: Any, y: Any, message: str | None) -> None:
        self._check(x.shape == y.shape, f"shapes {list(x.shape)} and {list(y.shape)}", message)
        self._check(x.dtype == y.dtype, f"dtypes {x.dtype} and {y.dtype}", message)

    def _check(self, holds: object, problem: str, message: str | None) -> None:
        if not holds:
            self.fail(f"{problem} : {message}" if message else problem)


def _is_numeric_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _largest(x: torch.Tensor, y: torch.Tensor) -> float:
    return (x - y).abs().max().item() if x.numel() else 0


__getattr__ = _missing.attributes_of("torch_npu.testing.testcase")
