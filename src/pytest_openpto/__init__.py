"""The pytest option `--openpto-check`. Without it, this imports neither `pypto` nor torch."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pypto.tools.checker import Report

_SECTION = "openpto check"
_FOUND: pytest.StashKey[Report] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("openpto")
    group.addoption(
        "--openpto-check", action="store_true", help="fail the tests whose kernels have errors"
    )
    group.addoption("--openpto-strict", action="store_true", help="check, and fail on warnings too")
    group.addoption(
        "--openpto-target",
        choices=["ascend910b", "ascend950"],
        help="check, with this chip's rules",
    )
    group.addoption(
        "--openpto-release",
        choices=["0.1.0", "0.1.1", "0.2.0", "9.1.0", "head", "0.3.0"],
        help="check, and judge by this release of PyPTO",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Fixtures are checked along with the test."""
    option = item.config.option
    target, release, strict = option.openpto_target, option.openpto_release, option.openpto_strict
    if not (option.openpto_check or strict or target or release):
        return (yield)
    from pypto.tools.checker import check

    with check(target, strict=strict, raises=False, release=release) as found:
        item.stash[_FOUND] = found
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    found = item.stash.get(_FOUND, None)
    if found and found.findings and (call.when == "call" or report.failed):
        text = "\n\n".join(map(str, found.findings))
        if found.failed and report.passed:
            report.outcome, report.longrepr = "failed", text
        else:
            report.sections.append((_SECTION, text))
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """Shows the warnings of the tests that passed, once for each line."""
    passed = terminalreporter.stats.get("passed", ())
    texts = (text for report in passed for title, text in report.sections if title == _SECTION)
    findings = {f.partition("]")[0]: f for text in texts for f in text.split("\n\n")}
    if findings:
        terminalreporter.section(_SECTION)
        terminalreporter.write_line("\n\n".join(findings.values()))
