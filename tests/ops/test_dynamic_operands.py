"""The catalogue again, on whole tensors whose sizes are known only at run time."""

import inspect
import itertools
import random
import re

import pytest
import torch
from ops import formats
from ops.catalogue import CATALOGUE
from ops.harness import Data, dt
from ops.test_catalogue import compare, draw

import pypto
from pypto.error import PyptoError

# These sort, split or slide along some axes, whose sizes must be constant.
STATIC_COLUMNS = "deinterleave gather_in_ub gathermask interleave mrgsort sort32 split topk unpack"
STATIC_ROWS = "argsort conv conv_backward_filter conv_backward_input pack scatter_update"
STATIC_ROWS += " scaled_dot_product_attention"  # for its groups of heads
REFUSALS = "Dynamic shape tensors are not allowed|needs a constant int"
MAY_REFUSE = {"bm": STATIC_ROWS.split(), "bmknw": f"{STATIC_ROWS} {STATIC_COLUMNS}".split()}
PARTS = 7


def kernel_of(body, annotations):
    def kernel(a, b=None, c=None, d=None, e=None, f=None, g=None, h=None, i=None):
        return body(*(x for x in (a, b, c, d, e, f, g, h, i) if x is not None))

    kernel.__annotations__ = dict(zip(inspect.signature(kernel).parameters, annotations))
    return pypto.jit(kernel)


def run_whole(entry, operands, letters):
    """The axes with these letters are dynamic."""
    annotations, tensors = [], []
    for declared, x in zip(entry.operands, operands):
        axes = zip(declared.axes.lower(), x.values.shape)
        shape = [pypto.DYNAMIC if letter in letters else size for letter, size in axes]
        annotations.append(pypto.Tensor(shape, dt(x.dtype)))
        tensors.append(x.values.to(formats.TORCH[x.dtype], copy=True))
    results = kernel_of(entry.call or getattr(pypto, entry.name), annotations)(*tensors)
    names = {dtype: name for name, dtype in formats.TORCH.items()}
    return [
        Data(x.to(torch.float64 if x.is_floating_point() else torch.int64), names[x.dtype])
        for x in (results if isinstance(results, tuple) else [results])
    ]


def is_plain(entry, dtype):
    gives = entry.gives if isinstance(entry.gives, tuple) else [entry.gives]
    dtypes = {dtype, *gives, *(x.dtype for x in entry.operands)} - {None}
    return bool(entry.operands) and dtypes <= formats.TORCH.keys()


@pytest.mark.parametrize("part", range(PARTS))
def test_operations_match_their_oracles(backend, exhaustive, part):
    cases = [
        (form, dtype, letters)
        for form, entry in enumerate(CATALOGUE)
        for dtype, letters in itertools.product(entry.dtypes, MAY_REFUSE)
        if is_plain(entry, dtype)
    ][part::PARTS]
    if not exhaustive:
        cases = random.Random(part).sample(cases, 12 if backend == "interpreter" else 4)
    for form, dtype, letters in cases:
        torch.manual_seed(form)
        entry, name = CATALOGUE[form], CATALOGUE[form].name
        operands = [draw(operand, dtype, False) for operand in entry.operands]
        try:
            compare(entry, dtype, operands, run_whole(entry, operands, letters))
        except Exception as error:
            is_refusal = isinstance(error, PyptoError) and re.search(REFUSALS, str(error))
            if not (is_refusal and name in MAY_REFUSE[letters]):
                error.add_note(f"form {form} of {name}, in {dtype}, with dynamic axes {letters}")
                raise
