"""Finds the release that a kernel is taken to be for."""

import pypto
from pypto.compat import dialect


def release_of(body, *tensors):
    """Records a call of `body`. The result is None if no release has all that it uses."""
    with pypto.options(), pypto.function("k", *tensors):
        body(*tensors)
        release = dialect.current().release
    return release and str(release)
