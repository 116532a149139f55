"""Turns checking on and off."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from pypto.compat.platform import platform
from pypto.compat.releases import Release
from pypto.distributed import session as communication
from pypto.language import observing
from pypto.runtime.jit import JitCallableWrapper
from pypto.tools.checker import children, remote
from pypto.tools.checker.ascend.chips import CHIPS
from pypto.tools.checker.findings import CheckError, Report
from pypto.tools.checker.observer import Observer

RELEASES = tuple(map(str, Release))


@contextmanager
def check(
    target: str | None = None,
    *,
    strict: bool = False,
    raises: bool = True,
    release: str | None = None,
) -> Iterator[Report]:
    """Checks the kernels that any thread or child process calls in the block, and gives the report.

    `target`, "ascend910b" or "ascend950", adds that chip's rules and sets `platform.npuarch`.
    `release`, such as "0.2.0", is the PyPTO to judge by, in place of each kernel's own dialect.
    With `raises`, the block ends in a `CheckError` if there is an error or, under `strict`, any
    finding.
    """
    if target not in (None, *CHIPS):
        raise ValueError(f"the target {target!r} is not one of: {', '.join(CHIPS)}")
    if release is not None and str(release) not in RELEASES:
        raise ValueError(f"the release {release!r} is not one of: {', '.join(RELEASES)}")
    report = Report(strict=strict)
    watch = functools.partial(_watching, target, None if release is None else Release(release))
    try:
        with watch(report), children.included(report, watch):
            yield report
    except Exception as error:
        if raises and report.findings:  # they may well be why a comparison has failed
            error.add_note(f"\n{report}")
        raise
    if raises and report.failed:
        raise CheckError(report)


@contextmanager
def _watching(target: str | None, release: Release | None, report: Report) -> Iterator[None]:
    chip = CHIPS[target] if target else None
    outer = observing.observer, communication.listener, platform.npuarch
    observing.observer = observer = Observer(report, chip, release)
    communication.listener = functools.partial(remote.report_unordered, report)
    if chip:
        platform.npuarch = chip.architecture
    # A checked kernel is traced afresh, and must not serve later calls.
    JitCallableWrapper._kernel_module_cache.clear()
    try:
        yield
    finally:
        observing.observer, communication.listener, architecture = outer
        observer.is_active = False
        if chip:
            platform.npuarch = architecture
        JitCallableWrapper._kernel_module_cache.clear()
