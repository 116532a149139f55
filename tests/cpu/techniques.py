"""Tells tests which of its techniques the compiler has used."""

from contextlib import contextmanager
from unittest import mock

from generator import coverage

from pypto.backends.cpu import target
from pypto.ir import remarks
from pypto.runtime import disk_cache


@contextmanager
def techniques():
    """Gives a set, which afterwards holds the names that `generator.coverage` knows."""
    used = set()
    with remarks.listening() as heard, mock.patch.object(disk_cache, "load", lambda name: None):
        yield used
    used |= coverage.features(heard)


def is_wide():
    """Tables and the hasty rounding need AVX2."""
    return target.current().has("avx2")


def lanes():
    return target.current().lanes
