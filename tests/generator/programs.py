"""Gives the program of a seed."""

import random

from generator.contractions import Contractions
from generator.statements import Statements
from generator.whole_tensors import WholeTensors

WHOLE_TENSORS = 1_000_000  # The programs from this seed on compute on whole tensors.


def is_contraction(seed):
    return seed % 3 == 2 and seed < WHOLE_TENSORS


def generate(seed):
    rng = random.Random(seed)
    real, recorded = rng.random() < 0.1, rng.random() < 0.3
    if seed >= WHOLE_TENSORS:
        writer = WholeTensors(rng)
    elif is_contraction(seed):
        writer = Contractions(rng, recorded)
    else:
        writer = Statements(rng, real, recorded)
    writer.doubles = seed % 7 == 0 and not writer.real
    return writer.program()
