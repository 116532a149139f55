"""The `torch.compile` back end that is known as `npugraph_ex`, and that `torchair` gives."""

from collections.abc import Callable
from typing import Any


def backend(graph: Any, example_inputs: object, **options: object) -> Callable[..., Any]:
    """Runs the traced graph as it is. Ascend's options have no effect."""
    return graph.forward  # type: ignore[no-any-return]
