"""Gives the program of a seed."""

import random

from generator.contractions import Contractions
from generator.statements import Statements


def is_contraction(seed):
    return seed % 3 == 2


def generate(seed):
    rng = random.Random(seed)
    real, recorded = rng.random() < 0.1, rng.random() < 0.3
    if is_contraction(seed):
        return Contractions(rng, recorded).program()
    return Statements(rng, real, recorded).program()
