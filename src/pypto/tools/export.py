"""Compiles a kernel to an object file and a C header, for programs without Python.

Describe each tensor that its annotation leaves open as NAME=DTYPE[SIZES], with ? for a dynamic
axis, and give each other argument as NAME=VALUE:

    openpto export model:attention 'q=bf16[?,32,128]' scale=0.125 --target avx2 -o build/attention
"""

import argparse
import ast
import functools
import importlib
import os
import re
import sys
from pathlib import Path

from pypto.backends.cpu.standalone import processors
from pypto.error import PyptoError
from pypto.export import export
from pypto.language.dtypes import DataType
from pypto.language.tensor import Tensor
from pypto.runtime.jit import JitCallableWrapper
from pypto.tools.terminal import CommandError

_TENSOR = re.compile(r"\s*(\w*)\s*\[([^\[\]]*)\]\s*")
_ALIASES = {"FLOAT32": "FP32", "FLOAT16": "FP16", "BFLOAT16": "BF16", "FLOAT64": "DOUBLE"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="MODULE:KERNEL", help="or FILE.py:KERNEL")
    parser.add_argument("arguments", nargs="*", metavar="NAME=VALUE", help="see above")
    parser.add_argument(
        "-o", "--output", metavar="STEM", default=".", help="write STEM.o and STEM.h; or a folder"
    )
    parser.add_argument("--target", choices=processors.NAMES, default="native")
    parser.add_argument("--name", help="the name of the C function; by default the kernel's")
    parser.add_argument(
        "--same",
        action="append",
        default=[],
        metavar="A=B",
        help="callers will pass the same memory for the tensors A and B",
    )


def run(options: argparse.Namespace) -> int:
    kernel = _find(options.kernel)
    tensors = kernel._definition.signature.tensors if isinstance(kernel, JitCallableWrapper) else {}
    arguments: dict[str, object] = {}
    for name, text in map(_pair, options.arguments):
        if name in arguments:
            raise CommandError(f"the argument {name!r} is given twice")
        arguments[name] = _tensor(name, text) if name in tensors else _constant(text)
    same = [_pair(word) for word in options.same]
    try:
        paths = export(
            kernel, options.output, arguments, target=options.target, name=options.name, same=same
        )
    except PyptoError as error:
        # With no kernel to blame, the line quoted would be that of the `openpto` script.
        own = error.span.excerpt() if error.span and error.span.file == sys.argv[0] else ""
        raise CommandError(str(error).removesuffix(f"\n{own}")) from None
    print(*paths, sep="\n")
    return 0


def _find(reference: str) -> object:
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise CommandError(f"name the kernel as MODULE:KERNEL or FILE.py:KERNEL, not {reference!r}")
    folder, module = os.getcwd(), source
    if source.endswith(".py"):
        if not os.path.isfile(source):
            raise CommandError(f"there is no file {source!r}")
        folder, module = str(Path(source).resolve().parent), Path(source).stem
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True  # nothing but the two files is written
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except Exception as error:
        raise CommandError(f"cannot load {reference}: {type(error).__name__}: {error}") from None


def _pair(word: str) -> tuple[str, str]:
    name, equals, value = word.partition("=")
    if not equals:
        raise CommandError(f"expected NAME=VALUE, not {word!r}")
    return name.strip(), value.strip()


def _tensor(name: str, text: str) -> Tensor:
    match = _TENSOR.fullmatch(text)
    sizes = [size.strip().replace("?", "-1") for size in match[2].split(",")] if match else []
    if not match or not all(re.fullmatch(r"-1|\d{1,12}", size, re.ASCII) for size in sizes):
        raise CommandError(f"describe the tensor {name} like fp32[?,128], not as {text!r}")
    try:
        return Tensor(list(map(int, sizes)), _dtype(match[1]) if match[1] else None, name)
    except PyptoError as error:
        raise CommandError(error) from None


def _dtype(text: str) -> DataType:
    word = text.upper().removeprefix("DT_")
    if found := DataType.__members__.get(f"DT_{_ALIASES.get(word, word)}"):
        return found
    known = ", ".join(dtype.name[3:].lower() for dtype in DataType if dtype.name != "DT_BOTTOM")
    raise CommandError(f"there is no dtype {text!r}; choose from {known}")


def _constant(text: str) -> object:
    """A Python literal, a dtype such as DT_FP32, or else the text itself."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return DataType.__members__.get(text.removeprefix("pypto."), text)
