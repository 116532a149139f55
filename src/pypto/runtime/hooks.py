"""How other packages take part in launches. Setting a hook takes effect at the next launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch

from pypto.backends.cpu.target import Target
from pypto.frontend.jit.guards.builder import Guards
from pypto.frontend.traced import Traced
from pypto.ir.tile import Function
from pypto.language.interface import Parameter
from pypto.language.options import Settings
from pypto.passes.tile.aliasing import Pattern
from pypto.runtime import linker

if TYPE_CHECKING:
    from pypto.backends.gpu.compiler import Schedule, Traits

T = TypeVar("T")
FormatReader = Callable[[torch.Tensor], bool]
Observer = Callable[[Callable[[], None], Sequence[torch.Tensor]], None]


class Tracing(NamedTuple):
    """A trace of a jit function, and its circumstances."""

    source: object  # the same for all functions that have this text
    traced: Traced
    parameters: dict[str, Parameter]
    settings: Settings
    defaults: Settings
    guards: Guards


def _ignore(*arguments: object) -> None:
    pass


@dataclass(eq=False)
class Session:
    """What tools attach. Kernels keep their traces, but have other code and launchers meanwhile.

    So each kernel that is launched in a session is loaded or scheduled in it. Its usual code is
    never touched, and serves again afterwards.
    """

    on_trace: Callable[[Tracing], None] = _ignore
    load_kernel: Callable[[Function, Pattern, Target], linker.Loaded] = linker.kernel
    on_schedule: "Callable[[Function, Pattern, Traits, Schedule], None]" = _ignore  # for a GPU
    _kept: WeakKeyDictionary[object, Any] = field(default_factory=WeakKeyDictionary)

    def kept(self, owner: object, first: Callable[[], T]) -> T:
        """What `owner` keeps for this session."""
        found: T = (
            self._kept[owner] if owner in self._kept else self._kept.setdefault(owner, first())
        )
        return found


session: Session | None = None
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
