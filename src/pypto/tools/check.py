"""Runs a program, and reports the mistakes in its kernels that give no error by themselves.

Kernels run on the interpreter and still write their results, so use small sizes. The status is
1 if there is an error, and otherwise the program's own. To silence a finding on one line, end the
line with `# openpto: ignore[NAME]`.
"""

import argparse
import contextlib
import json
import sys

from pypto.tools import script, terminal
from pypto.tools.checker import check
from pypto.tools.checker.ascend.chips import CHIPS
from pypto.tools.checker.session import RELEASES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=CHIPS, help="apply this chip's rules too")
    parser.add_argument(
        "--release",
        choices=RELEASES,
        help="judge by this release of PyPTO, not by each kernel's own",
    )
    parser.add_argument("--strict", action="store_true", help="give status 1 for warnings too")
    parser.add_argument("--format", choices=["text", "json"], default="text", help="of the report")
    parser.add_argument("-o", "--output", metavar="FILE", help="write the report to FILE")
    script.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    is_json = options.format == "json"
    # With JSON on standard output, the program's own printing must not get into it.
    diverted = sys.stderr if is_json and not options.output else sys.stdout
    checking = check(options.target, strict=options.strict, raises=False, release=options.release)
    with terminal.output(options.output, sys.stdout) as out:
        with (
            checking as report,
            contextlib.redirect_stdout(diverted),
            terminal.progress(report._summary),
        ):
            status = script.run(options)
        if status and not (report.launches or report.findings):
            terminal.spare(out)
        if is_json:
            print(json.dumps([x.as_json() for x in report.findings], indent=2), file=out)
        else:
            out.writelines(f"{finding.render(out)}\n\n" for finding in report.findings)
    sys.stdout.flush()
    print(f"openpto check: {report._summary()}", file=sys.stderr)
    return 1 if report.failed else status
