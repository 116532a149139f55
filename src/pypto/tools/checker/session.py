"""Turns checking on and off."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pypto.language import observing
from pypto.language.platform import platform
from pypto.runtime.jit import JitCallableWrapper
from pypto.tools.checker.ascend.chips import CHIPS
from pypto.tools.checker.findings import CheckError, Report
from pypto.tools.checker.observer import Observer


@contextmanager
def check(
    target: str | None = None, *, strict: bool = False, raises: bool = True
) -> Iterator[Report]:
    """Checks the kernels that any thread calls or records in the block, and gives the report.

    `target`, "ascend910b" or "ascend950", adds that chip's rules and sets `platform.npuarch`.
    With `raises`, the block ends in a `CheckError` if there is an error or, under `strict`, any
    finding.
    """
    if target not in (None, *CHIPS):
        raise ValueError(f"the target {target!r} is not one of: {', '.join(CHIPS)}")
    report, chip = Report(strict=strict), CHIPS[target] if target else None
    outer, architecture = observing.observer, platform.npuarch
    observing.observer = observer = Observer(report, chip)
    if chip:
        platform.npuarch = chip.architecture
    # A checked kernel is traced afresh, and must not serve later calls.
    JitCallableWrapper._kernel_module_cache.clear()
    try:
        yield report
    except Exception as error:
        if raises and report.findings:  # they may well be why a comparison has failed
            error.add_note(f"\n{report}")
        raise
    finally:
        observing.observer, observer.is_active = outer, False
        if chip:
            platform.npuarch = architecture
        JitCallableWrapper._kernel_module_cache.clear()
    if raises and report.failed:
        raise CheckError(report)
