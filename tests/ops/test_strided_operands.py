"""The catalogue again, on operands and results with random strides between guard pages."""

import random

import pytest
import torch
from generator.memory import Strided
from ops import formats
from ops.catalogue import CATALOGUE
from ops.harness import Data, bare, dt, listed
from ops.test_catalogue import compare, draw
from ops.test_dynamic_operands import is_plain, kernel_of

import pypto

PARTS = 4


def run_strided(body, operands, rng):
    probes = listed(body(*(bare(x.values.shape, x.dtype) for x in operands)))
    results = [Data(torch.ones(x.shape), x.dtype.name.removeprefix("DT_")) for x in probes]
    count, given = len(operands), [*operands, *results]

    def storing(*tensors):
        for result, out in zip(listed(body(*tensors[:count])), tensors[count:]):
            pypto.assemble(result, [0] * out.dim, out)

    tensors = [x.values.to(formats.TORCH[x.dtype], copy=True) for x in given]
    copies = [Strided([x], rng) for x in tensors]
    annotations = [pypto.Tensor(list(x.values.shape), dt(x.dtype)) for x in given]
    kernel_of(storing, annotations)(*(copy.views[0] for copy in copies))
    for copy in copies:
        copy.bring_back()
    return [
        Data(out.to(torch.float64 if out.is_floating_point() else torch.int64), x.dtype)
        for out, x in zip(tensors[count:], results)
    ]


@pytest.mark.parametrize("part", range(PARTS))
def test_operations_match_their_oracles(backend, exhaustive, part):
    cases = [
        (form, dtype)
        for form, entry in enumerate(CATALOGUE)
        for dtype in entry.dtypes
        if is_plain(entry, dtype)
    ][part::PARTS]
    if not exhaustive:
        cases = random.Random(part).sample(cases, 6)
    for form, dtype in cases:
        torch.manual_seed(form)
        entry, rng = CATALOGUE[form], random.Random(f"{form} {dtype}")
        operands = [draw(operand, dtype, False) for operand in entry.operands]
        try:
            body = entry.call or getattr(pypto, entry.name)
            compare(entry, dtype, operands, run_strided(body, operands, rng))
        except Exception as error:
            error.add_note(f"form {form} of {entry.name}, in {dtype}")
            raise
