"""The files that a launch leaves in the run's folder, when options ask for them."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Sequence
from pathlib import Path

import torch

from pypto._switches import output_folder
from pypto.language.verification import Goldens


class Timeline:
    """Stands in for Ascend's cost model: a Chrome trace of one launch, as it was measured here."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._written = False

    def record(self, start: float, seconds: float) -> None:
        """Writes the trace of a kernel's first launch, and again only if the file has gone."""
        path = Path(output_folder(), "CostModelSimulationOutput", "merged_swimlane.json")
        if self._written and path.exists():
            return
        self._written = True
        event = {"name": self._kernel, "ph": "X", "ts": start * 1e6, "dur": seconds * 1e6}
        event |= {"pid": os.getpid(), "tid": threading.get_native_id()}
        with contextlib.suppress(OSError):  # the results matter more than a read-only folder
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{event['tid']}")
            draft.write_text(json.dumps({"traceEvents": [event]}))
            draft.replace(path)


def compare(tensors: Sequence[torch.Tensor], goldens: Goldens, tolerances: Sequence[float]) -> None:
    """Logs each tensor that differs from its golden."""
    problems = [
        f"parameter {position}: {problem}"
        for position, (tensor, golden) in enumerate(zip(tensors, goldens))
        if golden is not None and (problem := _difference(tensor, golden, tolerances))
    ]
    if any(golden is not None for golden in goldens[len(tensors) :]):
        problems.append(f"there are {len(goldens)} goldens for {len(tensors)} parameters")
    if problems:
        path = Path(output_folder(), "verify", "interpreter.log")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as log:
            log.writelines(f"result FAILED: {problem}\n" for problem in problems)


def _difference(tensor: torch.Tensor, golden: torch.Tensor, tolerances: Sequence[float]) -> str:
    if tensor.numel() != golden.numel():
        return f"it has the shape {list(tensor.shape)}, and its golden {list(golden.shape)}"
    got, wanted = (
        (x.view(torch.uint8) if x.dtype is torch.float4_e2m1fn_x2 else x)
        .detach()
        .cpu()
        .double()
        .flatten()
        for x in (tensor, golden)
    )
    rtol, atol = (*tolerances, 0.0, 0.0)[:2]
    wrong = (~torch.isclose(got, wanted, rtol, atol, equal_nan=True)).nonzero().flatten().tolist()
    if not wrong:
        return ""
    first = f"element {wrong[0]} is {got[wrong[0]].item()}, not {wanted[wrong[0]].item()}"
    return f"{len(wrong)} of {len(got)} elements differ; {first}"
