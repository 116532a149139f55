"""What a case is, and how its contenders are made and verified."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.harness.timing import Call
from benchmarks.workloads.common import PEER_ERROR

SIZES = "decode", "prefill"
Formula = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    """Each function takes `arguments`, and returns the tensors to compare, those it writes too.

    Peers may return fewer than ours, which are then its first. The first peer is the reference.
    """

    arguments: Sequence[Any]  # on the CPU; each contender gets a copy with the same strides
    ours: Formula
    eager: Mapping[str, Formula]
    fusable: Formula | None  # what torch.compile gets
    backward: bool = False  # also the gradients of the first result, for what requires them
    error: float = PEER_ERROR  # relative, in norm


def contenders(case: Case, device: str, compiles: bool) -> dict[str, Call]:
    """The verified calls of the peers, and of "ours"."""
    formulas = {**case.eager, "ours": case.ours}
    if compiles and case.fusable:
        torch.compiler.reset()
        formulas["torch.compile"] = torch.compile(case.fusable, dynamic=False, fullgraph=True)
    calls, wanted = {}, None
    for name, formula in formulas.items():
        arguments = _copied(case.arguments, device if name == "ours" else "cpu")
        calls[name] = (_training if case.backward else functools.partial)(formula, *arguments)
        results = [x.detach().cpu().double() for x in _tensors(calls[name]())]
        wanted = wanted or results
        if not results or (name == "ours" and len(results) < len(wanted)):
            raise AssertionError(f"{name!r} gives too few results")
        for k, (got, want) in enumerate(zip(results, wanted)):
            if got.shape != want.shape or not torch.dist(got, want) <= case.error * want.norm():
                raise AssertionError(f"result {k} of {name!r} disagrees with the first peer's")
    return calls


def _copied(arguments: Sequence[Any], device: str) -> Sequence[Any]:
    @functools.cache  # A tensor that is passed twice stays one.
    def copy(x: torch.Tensor) -> torch.Tensor:
        memory = x.detach().as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
        view = memory.to(device, copy=True).as_strided(x.shape, x.stride(), x.storage_offset())
        return view.requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copy, arguments)


def _training(formula: Formula, *arguments: Any) -> Call:
    leaves = [x for x in _tensors(arguments) if x.requires_grad]
    like = _tensors(formula(*arguments))[0]
    gradient = torch.randn(like.shape, generator=torch.Generator().manual_seed(1)).to(like)

    def step() -> Any:
        result = formula(*arguments)
        first = result if torch.is_tensor(result) else result[0]
        return first, torch.autograd.grad(first, leaves, gradient)

    return step


def _tensors(values: object) -> list[torch.Tensor]:
    return [x for x in tree_leaves(values) if torch.is_tensor(x)]
