"""How other packages take part in launches. Setting a hook takes effect at the next launch."""

from collections.abc import Callable, Sequence

import torch

FormatReader = Callable[[torch.Tensor], bool]
Observer = Callable[[Callable[[], None], Sequence[torch.Tensor]], None]

is_nz: FormatReader | None = None
observer: Observer | None = None


def set_format_reader(reader: FormatReader | None) -> None:
    """`reader(tensor)` says whether a tensor is NZ, where the program names no format."""
    global is_nz
    is_nz = reader


def set_observer(function: Observer | None) -> None:
    """Every launch calls `function(run, written)` in place of running.

    `run()` does the launch, as often as it is called, and `written` are the tensors that it writes.
    """
    global observer
    observer = function
