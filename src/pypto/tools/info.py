"""Shows versions, the processor and the settings in force."""

import argparse
import platform
from importlib import metadata

import llvmlite.binding as llvm
import torch

from pypto import _switches, cpp
from pypto.backends.cpu import target
from pypto.tools import terminal

_NOTABLE = "avx2 fma f16c avxvnni avx512f avx512vnni avx512bf16 amx-bf16 neon dotprod bf16"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cmake-dir", action="store_true", help="print only the folder for find_package(OpenPTO)"
    )
    parser.add_argument(
        "--include-dir", action="store_true", help="print only the folder of the C++ headers"
    )


def run(options: argparse.Namespace) -> int:
    if options.cmake_dir or options.include_dir:
        print(cpp.CMAKE_DIR if options.cmake_dir else cpp.INCLUDE_DIR)
        return 0
    try:
        cpu, backend = target.current(), _switches.backend()
    except ValueError as error:
        raise terminal.CommandError(error) from None
    rows = {
        "OpenPTO": _version("openpto"),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "NumPy": _version("numpy"),
        "LLVM": ".".join(map(str, llvm.llvm_version_info)),
        "back end": backend,
        "processor": f"{cpu.cpu} ({cpu.triple})",
        "vectors": " ".join([f"{32 * cpu.lanes} bits", *filter(cpu.has, _NOTABLE.split())]),
        "threads": str(torch.get_num_threads()),
        "cache": str(_switches.cache_dir()),
    }
    print(*terminal.table(list(rows.items()), "<<"), sep="\n")
    return 0


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"
