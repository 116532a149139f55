import itertools
import math
import random

import pytest
import torch
from ops import formats
from ops.catalogue import CATALOGUE
from ops.catalogue.entries import AXES
from ops.harness import Data, assert_same, run_all

import pypto
from pypto import experimental
from pypto.language import ops, pytorch

NAMES = sorted({entry.name for entry in CATALOGUE})

# One step of the format where that is coarse; a few for FP32 and DOUBLE.
RELATIVE_ERROR = {"FP32": 2e-6, "DOUBLE": 4e-15, "FP16": 2**-10, "BF16": 2**-7}


def draw(operand, dtype, tails):
    dtype = operand.dtype or dtype
    shape = tuple(AXES[axis.lower()][0] for axis in operand.axes)
    valid = [AXES[axis.lower()][tails and not axis.isupper()] for axis in operand.axes]
    low, high = operand.low, operand.high
    if dtype == "BOOL":
        values = torch.randint(2, valid)
    elif formats.is_integer(dtype):
        values = torch.randint(max(low, 0) if dtype[0] == "U" else low, high + 1, valid)
    else:
        values = torch.empty(valid, dtype=torch.float64).uniform_(low, high)
        # Whole numbers bring ties, zeros and exact quotients.
        whole = values.round().clamp(math.ceil(low), math.floor(high))
        values = values.where(torch.rand(valid) < 0.7, whole)
    return Data(formats.held(values, dtype), dtype, shape if tails else None)


def check(entry, dtype, tails):
    operands = [draw(operand, dtype, tails) for operand in entry.operands]
    results = run_all(entry.call or getattr(pypto, entry.name), *operands)
    compare(entry, dtype, operands, results)


def compare(entry, dtype, operands, results):
    expected = entry.oracle(*(x.values.clone() for x in operands))
    expected = [expected] if isinstance(expected, torch.Tensor) else expected
    dtypes = entry.gives if isinstance(entry.gives, tuple) else [entry.gives] * len(expected)
    for result, values, gives in zip(results, expected, dtypes, strict=True):
        assert result.dtype == (gives or dtype)
        exact = entry.exact or result.dtype not in RELATIVE_ERROR
        error = entry.error.get(dtype, 0) if isinstance(entry.error, dict) else entry.error
        rtol, atol = (0, 0) if exact else (RELATIVE_ERROR[result.dtype], error)
        atol *= 2**-29 if result.dtype == "DOUBLE" else 1  # It has so many more bits than FP32.
        atol += 2**-24 * (result.dtype == "FP16" and not exact)
        assert_same(result.values, formats.held(values, result.dtype), rtol, atol)


@pytest.mark.parametrize("name", NAMES)
def test_operation_matches_its_oracle(backend, exhaustive, name):
    entries = [entry for entry in CATALOGUE if entry.name == name]
    cases = [
        (form, dtype, tails)
        for form, entry in enumerate(entries)
        for dtype, tails in itertools.product(entry.dtypes, (False, True))
    ]
    if not exhaustive:
        rng = random.Random(name)
        cases = [rng.choice([case for case in cases if case[2] == tails]) for tails in (0, 1)]
        cases = cases[backend == "cpu" :]  # Compiling takes the time, and tails ask more of it.
    for form, dtype, tails in cases:
        torch.manual_seed(form)
        try:
            check(entries[form], dtype, tails)
        except Exception as error:
            error.add_note(f"form {form} of {name}, in {dtype}, with tails={tails}")
            raise


def test_every_operation_is_in_the_catalogue():
    operations = {*ops.__all__, *pytorch.__all__, *experimental.__all__}
    elsewhere = {name for name in operations if name.endswith("_options") or "shmem" in name}
    elsewhere |= {"assume_divisible", "auto_mix_partition", "set_operation_config"}  # no tensors
    assert operations - elsewhere == set(NAMES)
