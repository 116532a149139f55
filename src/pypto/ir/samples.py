"""Refutes false claims about expressions, by evaluating them in a few hundred sample runs at once.

A search for a proof costs the most when it fails, and nearly all that fail are after something
false. Samples only ever end a search, so no result depends on their being right.

A run gives each symbol a value that its bounds allow. Where it never enters a loop, that loop's
counter is NaN, and so is everything computed from it.
"""

import random
import zlib
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from pypto.ir.expr import Atom, Call, Expr, Sym

Samples: TypeAlias = NDArray[np.float64]

_RUNS, _STREAMS = 512, 509
_ZEROS = np.zeros(_RUNS)
_EXACT = 2**53  # A float holds every integer up to this one.


def _table(draw: Callable[[random.Random], float]) -> Samples:
    generator = random.Random(0)
    return np.array([draw(generator) for _ in range(_RUNS + _STREAMS)], np.float64)


_BITS = _table(lambda r: r.choice([0, 1, 2, 3, 4, 5, 6, 7, 7, 8, 8, 9, 10, 11, 12, 13]))
_SIGNS = _table(lambda r: r.choice([1] * 9 + [-1]))
_FRACTIONS = _table(lambda r: r.choice([0, 1, r.random()]))
# Half of the runs take numbers of the form 2**k - 1, which enter every loop of a `loop_unroll`.
_NOISE, _IS_NOISY = _table(random.Random.random), np.arange(_RUNS) % 2


def is_ever_negative(e: Expr) -> bool:
    return bool(np.count_nonzero(_of(e) < 0))


def _of(e: Expr) -> Samples:
    if e.wild and e.scale > _EXACT:
        return np.full(_RUNS, np.nan)
    total = _ZEROS + float(e.const)
    for monomial, coefficient in e.terms:
        term: Samples | float = float(coefficient)
        for atom in monomial:
            if atom.samples is None:
                atom.samples = _of_atom(atom)
            term = atom.samples * term
        total += term
    return total


def _of_atom(atom: Atom) -> Samples:
    if isinstance(atom, Sym):
        return _drawn(atom)
    assert isinstance(atom, Call)
    args = list(map(_of, atom.args))
    return np.where(np.isnan(sum(args)), np.nan, _FUNCTIONS[atom.op](*args))


def _drawn(sym: Sym) -> Samples:
    """The values follow from the symbol's text, so that every process compiles the same code."""
    text = repr((sym.name, sym.hi, [len(x.terms) for x in sym.upper]))
    start = zlib.crc32(text.encode()) % _STREAMS
    own = slice(start, start + _RUNS)
    lo, hi = float(sym.lo), float(sym.hi)
    if not sym.upper:
        size = np.floor(2 ** (_BITS[own] + _NOISE[own] * _IS_NOISY)) - 1
        return np.asarray(np.clip(size * _SIGNS[own], lo, hi))
    room = np.minimum.reduce([np.full(_RUNS, hi), *map(_of, sym.upper)]) - lo
    return np.where(room >= 0, lo + np.floor(room * _FRACTIONS[own]), np.nan)


_FUNCTIONS: dict[str, Callable[..., Samples]] = {
    "min": np.minimum,
    "max": np.maximum,
    "div": lambda a, b: np.trunc(a / (b + (b == 0))) * (b != 0),
    "mod": lambda a, b: np.fmod(a, b + (b == 0)),
    "le": np.less_equal,
    "eq": np.equal,
    "select": np.where,
}
