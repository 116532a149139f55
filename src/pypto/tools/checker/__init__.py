"""Finds the mistakes in a kernel that give no error by themselves.

`observer` watches the kernel being traced, and `machine` runs it on the interpreter with shadow
state. `ascend` has the hardware's rules, and `verdicts` picks those of one release.
"""

from pypto.tools.checker.findings import CheckError, Finding, Report
from pypto.tools.checker.session import check

__all__ = ["CheckError", "Finding", "Report", "check"]
