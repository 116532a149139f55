"""The limits of the gradients of `conv`."""

from __future__ import annotations

from pypto.tools.checker.ascend.chips import Chip
from pypto.tools.checker.ascend.problems import Problems
from pypto.tools.checker.calls import Call
from pypto.tools.checker.verdicts import Problem

OPERATIONS = ("conv_backward_input", "conv_backward_filter")


def problems(call: Call, chip: Chip) -> Problems:
    op, paddings = call.op, list(map(int, call.arguments["paddings"]))
    if chip.is_950:
        yield Problem("ascend-operation", f"{chip.name} has no {op}", "it needs an Ascend 910B")
    if (rank := call.result.dim) != 4:
        text = f"{op} takes 4 axes on Ascend, but gets {rank}"
        yield Problem("ascend-rank", text, "make it a 2-D convolution")
    if (groups := int(call.arguments["groups"])) != 1:
        text = f"{op}: there are {groups} groups, and Ascend takes one"
        yield Problem("ascend-operation", text, "call it for each group")
    if op == "conv_backward_input" and paddings[::2] != paddings[1::2]:
        text = f"{op}: the paddings {paddings} are not symmetric"
        yield Problem("ascend-operation", text, "pad both ends of an axis alike")
