"""Runs a program, and shows the time of each kernel and of each of its lines.

GB/s counts the reads and writes of a kernel's arguments, and GFLOP/s its matmuls and its
floating-point operations, with `exp` and the like as one each.
"""

import argparse
import sys

from pypto.tools import script, terminal
from pypto.tools.performance import profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="also write a timeline of each thread, for Perfetto"
    )
    script.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    with terminal.output(options.output, None) as out:
        with (
            profile(timeline=out is not None, quiet=True) as report,
            terminal.progress(lambda: terminal.counted(len(report.kernels), "kernel")),
        ):
            status = script.run(options)
        if status and not report.kernels:
            terminal.spare(out)
        print(report._text(sys.stdout))
        if out:
            out.write(report._chrome_trace())
    return status
