"""Matrix products, by the routine of `pypto.matmul` and so with its bits.

Each gives `alpha * a @ b + beta * addend`, where the addend may be a single `row`.
"""

import pypto
from torch_npu._kernels import Box, Flat, kernel

Matrix = pypto.Tensor([pypto.DYNAMIC] * 2)

# A bound on K, which is summed in one piece; whether a and b are transposed, and the result FP32.
Form = tuple[int, bool, bool, bool]

_ROWS, _COLUMNS = 512, 1024


@kernel
def mm(
    a: Matrix,
    b: Matrix,
    row: Flat | None,
    addend: Matrix | None,
    form: Form,
    alpha: float,
    beta: float,
) -> pypto.Tensor:
    return _product(a, b, row, addend, form, alpha, beta)


@kernel
def bmm(
    a: Box, b: Box, row: Flat | None, addend: Box | None, form: Form, alpha: float, beta: float
) -> pypto.Tensor:
    return _product(a, b, row, addend, form, alpha, beta)


def _product(
    a: pypto.Tensor,
    b: pypto.Tensor,
    row: pypto.Tensor | None,
    addend: pypto.Tensor | None,
    form: Form,
    alpha: float,
    beta: float,
) -> pypto.Tensor:
    depth, a_trans, b_trans, widens = form
    batch, rows, columns = (
        a.shape[:-2],
        a.shape[-1 if a_trans else -2],
        b.shape[-2 if b_trans else -1],
    )
    out = pypto.tensor([*batch, rows, columns], pypto.DT_FP32 if widens else a.dtype)
    for index in pypto.loop(*batch) if batch else [None]:
        lead = [index] * len(batch)
        for i in pypto.loop(0, rows, _ROWS):
            for j in pypto.loop(0, columns, _COLUMNS):
                left = window(a, [_ROWS, depth], [*lead, i, 0], a_trans)
                right = window(b, [depth, _COLUMNS], [*lead, 0, j], b_trans)
                total = pypto.matmul(left, right, pypto.DT_FP32)
                total = total if alpha == 1 else total * alpha
                if row is not None:
                    total += pypto.view(row, [_COLUMNS], [j]).float() * beta
                if addend is not None:
                    total += window(addend, [_ROWS, _COLUMNS], [*lead, i, j]).float() * beta
                pypto.assemble(total.to(out.dtype), [*lead, i, j], out)
    return out


def window(
    x: pypto.Tensor, shape: list[int], start: list[pypto.SymInt], is_transposed: bool = False
) -> pypto.Tensor:
    """A part of one matrix in `x`, or in `x.mT`."""
    *lead, i, j = start
    if is_transposed:
        return window(x, shape[::-1], [*lead, j, i]).mT
    return pypto.view(x, [1] * len(lead) + shape, start)
