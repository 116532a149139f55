"""Names what a kernel uses that only OpenPTO has, and says how PyPTO spells it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from pypto.ir.tile import Position
from pypto.language.dtypes import DT_DOUBLE
from pypto.language.extensions import Extension
from pypto.language.trace import Use
from pypto.tools.checker.ascend.rules import MOVES
from pypto.tools.checker.calls import Call
from pypto.tools.checker.findings import Report

# The name of each one's finding, and its advice.
FINDINGS = {
    Extension.DYNAMIC_OPERAND: (
        "extension-dynamic-operand",
        "walk the axis with pypto.loop, and compute on views of a constant shape: x[i : i + 32, :]",
    ),
    Extension.RETURN: (
        "extension-return",
        "take the result as a parameter, and store it with `out[:] = ...`",
    ),
    Extension.STRIDES: (
        "extension-strides",
        "pass a copy made with .contiguous(), and copy an output back afterwards",
    ),
    Extension.OPTIONAL_TENSOR: (
        "extension-optional-tensor",
        "always pass a tensor, with a bool parameter that says if it counts",
    ),
    Extension.BATCH_AXES: (
        "extension-batch-axes",
        "declare one DYNAMIC axis, and pass x.flatten(0, -2)",
    ),
    Extension.ASSERTION: ("extension-assertion", "test the sizes in Python, before the call"),
    Extension.SCALAR_FLOAT: (
        "extension-scalar-float",
        "declare the axis STATIC, or compute the number in Python and pass it",
    ),
    Extension.FP64: ("extension-fp64", "compute in FP32"),
    Extension.TORCH_SPELLING: (
        "extension-torch-spelling",
        "use the operations of PyPTO, with their own names and keywords",
    ),
}


def computes_in_fp64(call: Call) -> bool:
    """Any operation may, so this is seen here, and not recorded by each of them."""
    tensors = () if call.op in MOVES else (*call.operands, *call.results)
    return any(x._handle.type.dtype is DT_DOUBLE for x in tensors)


def tell(uses: Iterable[Use], kernel: Position, report: Report) -> None:
    """One finding for each extension and line. `kernel` is the line of a use that has none."""
    names: dict[tuple[Extension, Position], dict[str, None]] = defaultdict(dict)
    for use in uses:
        names[use.extension, use.position or kernel][use.name] = None
    for (extension, at), found in names.items():
        (name, advice), listed = FINDINGS[extension], ", ".join(filter(None, found))
        text = f"{extension.value}{listed and f' ({listed})'} does not run on Ascend"
        report._add(name, "error", at, text, advice)
