"""Linear layers over each common packing of weights, with their values in plain PyTorch."""

from typing import NamedTuple

import torch

import pypto
from pypto import DT_FP32, DT_INT8, DT_INT32, Tensor

TYPES = {torch.float32: DT_FP32, torch.bfloat16: pypto.DT_BF16, torch.int8: DT_INT8}
TABLE = torch.tensor([-24.0, -16, -11, -7, -5, -3, -1, 0, 1, 2, 4, 6, 9, 13, 18, 25])


class Packing(NamedTuple):
    stored: torch.dtype
    count: int = 1  # An element holds so many 4-bit codes,
    run: int = 1  # which are so far apart in the matrix.
    side: str = "k"  # They are neighbours along this axis.
    has_table: bool = False
    group: int = 32  # So many weights along K share a scale.


PACKINGS = {
    "halves of a group": Packing(torch.uint8, 2, run=16),
    "halves along N": Packing(torch.uint8, 2, run=16, side="n"),
    "adjacent nibbles": Packing(torch.uint8, 2),
    "adjacent nibbles along N": Packing(torch.uint8, 2, side="n"),
    "words": Packing(torch.int32, 8, group=128),
    "words along N": Packing(torch.int32, 8, side="n"),
    "a table": Packing(torch.uint8, 2, has_table=True),
    "INT8": Packing(torch.int8),
    "FP8": Packing(torch.float8_e4m3fn),
}
PLAIN_BF16 = Packing(torch.bfloat16)


def parted(shape, axis, *inner):
    return [*shape[:axis], -1, *inner, *shape[axis + 1 :]]


class Linear(NamedTuple):
    """`x @ weights`. Floats have a scale for each group, and all sums are exact."""

    packing: Packing
    dtype: torch.dtype
    transposed: bool

    def axis(self, side):
        return int((side == "k") == self.transposed)

    def case(self, m, k, n, live=None):
        """Gives the arguments, of which the last is the output, and what that should hold."""
        stored, count, run, side, has_table, group = self.packing
        live = k if live is None else live
        top = 128 if self.dtype is torch.int8 else 4
        x = torch.randint(-top, top, (m, k)).to(self.dtype)
        shape = [n, k] if self.transposed else [k, n]
        if count == 1:
            top = 128 if stored is torch.int8 else 16
            values = torch.randint(-top, top, shape)
            packed = values.to(stored)
        else:
            codes, axis = torch.randint(0, 16, shape), self.axis(side)
            values = TABLE[codes] if has_table else codes - 8
            parts = codes.reshape(parted(shape, axis, count, run)).unbind(axis + 1)
            packed = sum(part << 4 * j for j, part in enumerate(parts)).to(stored)
            packed = packed.reshape(parted(shape, axis))
        shape[self.axis("k")] = -(-k // group)
        scales = 2.0 ** torch.randint(-1, 2, shape)
        if self.is_scaled:
            values = values * scales.repeat_interleave(group, self.axis("k"))
        weights = (values.T if self.transposed else values).double()
        out = torch.zeros(m, n, dtype=torch.int32 if self.dtype is torch.int8 else torch.float32)
        arguments = [x, packed, scales, TABLE, torch.tensor([live], dtype=torch.int32), out]
        return arguments, x[:, :live].double() @ weights[:live]

    @property
    def is_scaled(self):
        return self.dtype.is_floating_point and self.packing.stored is not self.dtype

    def weights(self, w, scales, table):
        _, count, run, side, has_table, group = self.packing
        shape, axis = list(w.shape), self.axis(side)
        if count > 1:
            w = pypto.reshape(w, parted(shape, axis, 1, run))
            parts = [pypto.bitwise_right_shift(w, 4 * j) for j in range(count)]
            w = pypto.concat([pypto.bitwise_and(part, 15) for part in parts], axis + 1)
            shape[axis] *= count
            w = pypto.cast(pypto.reshape(w, shape), DT_INT32)
            if has_table:
                w = pypto.reshape(pypto.gather(table, 0, pypto.reshape(w, [-1])), shape)
            else:
                w = w - 8
        if self.is_scaled:
            axis = self.axis("k")
            w = pypto.reshape(pypto.cast(w, DT_FP32), parted(shape, axis, group))
            w = pypto.reshape(w * pypto.unsqueeze(scales, axis + 1), shape)
        return pypto.cast(w, TYPES[self.dtype])

    def kernel(self, is_cut_short=False):
        """With `is_cut_short`, only the first `live` elements of each row of x count."""

        @pypto.jit
        def linear(
            x: Tensor(), w: Tensor(), scales: Tensor(), table: Tensor(), live: Tensor(),
            out: Tensor(),
        ):  # fmt: skip
            if is_cut_short:
                x = pypto.view(x, x.shape, [0, 0], valid_shape=[x.shape[0], live[0]])
            b = self.weights(w, scales, table)
            out[:] = pypto.matmul(x, b, out.dtype, b_trans=self.transposed)

        return linear
