"""Gives the program of a seed."""

import random

from generator.contractions import Contractions
from generator.statements import Statements


def is_contraction(seed):
    return seed % 3 == 2


def generate(seed):
    rng = random.Random(seed)
    real, recorded = rng.random() < 0.1, rng.random() < 0.3
    writer = (
        Contractions(rng, recorded) if is_contraction(seed) else Statements(rng, real, recorded)
    )
    writer.doubles = seed % 7 == 0 and not writer.real
    return writer.program()
