"""How other packages take part in launches. Setting a hook takes effect at the next launch."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from pypto.backends.cpu.target import Target
from pypto.frontend.jit.guards.builder import Guards
from pypto.frontend.traced import Traced
from pypto.ir.tile import Function
from pypto.language.interface import Parameter
from pypto.passes.tile.aliasing import Pattern
from pypto.runtime.linker import Loaded

if TYPE_CHECKING:
    from pypto.backends.gpu.compiler import Schedule, Traits

FormatReader = Callable[[torch.Tensor], bool]
Observer = Callable[[Callable[[], None], Sequence[torch.Tensor]], None]


class Tracing(NamedTuple):
    """A jit function has just been traced, under these circumstances."""

    function: Callable[..., Any]
    traced: Traced
    parameters: dict[str, Parameter]
    settings: dict[tuple[str, str], Any]
    guards: Guards


# For the command-line tools, which set them before a program starts.
on_trace: Callable[[Tracing], None] | None = None
load_kernel: Callable[[Function, Pattern, Target], Loaded] | None = None  # in the linker's place
on_schedule: "Callable[[Function, Pattern, Traits, Schedule], None] | None" = None  # for a GPU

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
