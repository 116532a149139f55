"""Runs a program, and shows by source line what the compiler made of each kernel:
which release it is for, what was fused, which loops run in parallel or why not, and
why a kernel was compiled again.
For the GPU back end it shows the generated Triton, and the Python that launches it.
"""

import argparse
import sys

from pypto.tools import script, terminal
from pypto.tools.performance import explain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-k", "--kernel", metavar="NAME", help="only the kernels of this name")
    add("--ir", action="store_true", help="also show the IR after each pass")
    add("--asm", action="store_true", help="also show the assembly")
    add("-o", "--output", metavar="FILE", help="write the report here, not to standard output")
    script.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    with terminal.output(options.output, sys.stdout) as out:
        with (
            explain(options.kernel, ir=options.ir, asm=options.asm, quiet=True) as report,
            terminal.progress(lambda: terminal.counted(len(report.kernels), "kernel")),
        ):
            status = script.run(options)
        if status and not report.kernels:
            terminal.spare(out)
        print(report._text(out), file=out)
    return status
