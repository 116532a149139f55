"""A compiled kernel, and the general way to launch it on torch tensors."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pypto._locks import cached_property
from pypto.analysis.effects import Effects
from pypto.compat.staging import StandIn
from pypto.error import PyptoRtError
from pypto.frontend.traced import Traced
from pypto.ir import scalar
from pypto.ir.builder import user_position
from pypto.ir.expr import Expr
from pypto.language import dtypes, verification
from pypto.language.enums import TileOpFormat
from pypto.language.extensions import Extension
from pypto.language.interface import Interface, Parameter
from pypto.language.trace import Use
from pypto.language.views import NIBBLES
from pypto.passes.tile import results, shortfall
from pypto.passes.tile.strides import Spacings
from pypto.runtime import dlpack, graphs, hooks, placement, reports
from pypto.runtime.arguments import ND, NZ, gpu_of, last_axis_factor, seen_shape, stored_shape
from pypto.runtime.executable import Constants, Executable, bits
from pypto.runtime.placement import Placement
from pypto.runtime.prepacked import Argument, Prepacked, outline


class _Layout(NamedTuple):
    """The torch shape that an argument must be padded to, and the bytes that the kernel may use."""

    shape: list[int]
    size: int


@dataclass(frozen=True)
class _Staging:
    """The memory that the kernel gets, and the part of it that mirrors the caller's tensor."""

    memory: torch.Tensor
    mirror: torch.Tensor
    original: torch.Tensor


class Kernel:
    def __init__(self, traced: Traced, compiled: Executable | None = None) -> None:
        """`compiled` is the code of an earlier trace that gave the same program."""
        if traced.runs and traced.refusal:
            raise traced.refusal
        self.traced = traced
        self.executable = compiled or (
            Executable(traced.function, traced.runner) if traced.runs else None
        )
        self._for_short_arguments = functools.cache(functools.partial(_checking_short, traced))
        self._timeline = reports.Timeline(traced.function.name)

    @cached_property
    def written(self) -> tuple[bool, ...]:
        """For each parameter."""
        return self.executable.written if self.executable else ()

    @cached_property
    def read(self) -> tuple[bool, ...]:
        function = self.traced.function
        exposed = Effects().of_block(function.body).exposed
        return tuple(ref.buffer in exposed for ref in function.params)

    @property
    def _accessed(self) -> tuple[Sequence[bool], Sequence[bool]]:
        """What the latest launch has read, and what it has written."""
        return self.traced.accesses or (self.read, self.written)

    @property
    def is_direct(self) -> bool:
        """Whether tensors of the declared shapes can be passed on as addresses and sizes."""
        traced = self.traced
        return not (traced.simulates or traced.tolerances is not None) and all(
            p.format is ND or None not in p.shape[-2:] for p in traced.interface.parameters
        )

    def suits(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether a trace for these would broadcast the same axes."""
        dims = dict(zip(self.traced.interface.dims, self._measure(tensors, None)[1]))
        return all(broadcast.holds(dims) for broadcast in self.traced.interface.broadcasts)

    def uses_gpu(self, arguments: Sequence[Argument]) -> bool:
        is_on_gpu = gpu_of(list(map(outline, arguments))) >= 0
        return is_on_gpu or bool(self.executable and self.executable.wants_gpu)

    def arrange(self, tensors: Sequence[torch.Tensor]) -> Placement:
        """How the kernel takes those that are not contiguous. Only compiled code has strides."""
        code = self.executable
        if not (code and any(map(placement.is_strided, tensors))):
            return Placement()
        is_compiled = self.is_direct and (code.is_native or code.wants_gpu)
        shapes = [
            parameter.shape if is_compiled and _sees_as_it_is(parameter, tensor) else None
            for parameter, tensor in zip(self.traced.interface.parameters, tensors)
        ]
        return placement.arrange(tensors, self.written, shapes)

    def place(self, tensors: Sequence[torch.Tensor]) -> Placement:
        """As `arrange`, for tensors that nothing has checked for overlaps yet."""
        self._refuse_writes(tensors, self.written)
        return self.arrange(tensors)

    def launch(
        self,
        arguments: Sequence[Argument],
        formats: Sequence[TileOpFormat] | None = None,
        stand_ins: Mapping[int, StandIn] | None = None,
        floats: Sequence[float] = (),
    ) -> Any:
        """Runs on the arguments, of which some may be `stand_ins`, and gives what it returns."""
        made = self._allocated(arguments) if self.traced.interface.results else []
        if self.executable:
            self._launch([*arguments, *made], formats, floats)
        for position, stand_in in (stand_ins or {}).items():
            if self._has_written(position):
                stand_in.write_back()
        return self.traced.interface.returned(made)

    def _has_written(self, position: int) -> bool:
        return any(self._accessed[1][position : position + 1])

    def result_options(self, arguments: Sequence[Argument]) -> list[dict[str, Any]]:
        """The dtype and the device of each result."""
        devices = [outline(x).device for x in arguments]
        default = "cpu" if devices or self.traced.simulates else "npu"
        device = next((x for x in devices if x.type != "cpu"), default)
        types = (x.dtype for x in self.traced.interface.parameters[len(arguments) :])
        return [{"dtype": dtypes.to_torch_dtype(dtype), "device": device} for dtype in types]

    def _allocated(self, arguments: Sequence[Argument]) -> list[torch.Tensor]:
        interface = self.traced.interface
        sizes = dict(zip(interface.dims, self._measure([*map(outline, arguments)], None)[1]))
        # Compiled code writes all of its results, but a tool runs the program as it is.
        allocate = torch.zeros if self.traced.runner or not self.executable else torch.empty
        return [
            allocate([scalar.evaluate(size, sizes) for size in shape], **options)
            for shape, options in zip(result_shapes(interface), self.result_options(arguments))
        ]

    def _launch(
        self,
        arguments: Sequence[Argument],
        formats: Sequence[TileOpFormat] | None,
        floats: Sequence[float],
    ) -> None:
        if self.traced.accesses is None:
            self._refuse_writes(arguments, self.written)
        else:
            self.traced.screen_writes = functools.partial(self._refuse_writes, arguments)
        tensors = list(map(outline, arguments))
        self._note_strides(tensors)
        name, written = self.traced.function.name, list(itertools.compress(tensors, self.written))
        graphs.refuse_capture(name)
        graphs.refuse_tangents(f"the kernel {name}", tensors)
        layouts, dims = self._measure(tensors, formats)
        self.traced.interface.check(dims)
        run = functools.partial(self._observed_run, tuple(arguments), layouts, dims, floats)
        if hooks.observer:
            hooks.observer(run, written)
        else:
            run()

    def _note_strides(self, tensors: Sequence[torch.Tensor]) -> None:
        """This extension is a matter of the call, so the trace could not know of it."""
        for ref, tensor in zip(self.traced.function.params, tensors):
            if placement.is_strided(tensor):
                use = Use(Extension.STRIDES, ref.buffer.name, user_position())
                if use not in self.traced.extensions:
                    self.traced.extensions = [*self.traced.extensions, use]

    def _refuse_writes(self, arguments: Sequence[Argument], written: Sequence[bool]) -> None:
        plain = [None if isinstance(x, Prepacked) else x for x in arguments]
        if any(x is not None and placement.is_strided(x) for x in plain):
            names = [ref.buffer.name for ref in self.traced.function.params]
            placement.refuse_overlaps(plain, written, names)
        for ref, argument in itertools.compress(
            zip(self.traced.function.params, arguments), written
        ):
            if isinstance(argument, Prepacked):
                name = repr(ref.buffer.name) if ref.buffer.name else "an argument"
                text = f"the kernel writes to {name}, but a prepacked operand is read-only"
                advice = "pass a plain tensor, such as the one that its .unpack() gives"
                raise PyptoRtError(ValueError(f"{text}\nhelp: {advice}"))
            if dlpack.is_read_only(argument):
                text = f"the kernel writes to '{ref.buffer.name}', but that array is read-only"
                raise PyptoRtError(ValueError(text))

    def _measure(
        self, tensors: Sequence[torch.Tensor], formats: Sequence[TileOpFormat] | None
    ) -> tuple[list[_Layout], list[int]]:
        """How the kernel will see each tensor, and the values of its dynamic axes."""
        layouts, dims = [], []
        for k, (parameter, tensor) in enumerate(zip(self.traced.interface.parameters, tensors)):
            dtype, is_nz = parameter.dtype, NZ in (parameter.format, formats and formats[k])
            format = NZ if is_nz and parameter.fits(seen_shape(tensor, dtype, NZ)) else ND
            shape = parameter.sizes(seen_shape(tensor, dtype, format), f"argument {k}")
            dims += [n for n, declared in zip(shape, parameter.shape) if declared is None]
            if dtype in NIBBLES:
                shape[-1] = (shape[-1] + 1) // 2
            size = math.prod(shape) * dtypes.bytes_of(dtype)
            layouts.append(_Layout(stored_shape(tensor, format), size))
        return layouts, dims

    def _observed_run(
        self,
        arguments: Sequence[Argument],
        layouts: Sequence[_Layout],
        dims: Sequence[int],
        floats: Sequence[float],
    ) -> None:
        """Shows the launch to torch's profiler, and to autograd."""
        name, tensors = self.traced.function.name, tuple(map(outline, arguments))
        try:
            with torch._C._profiler._RecordFunctionFast(f"pypto::{name}", tensors):
                self._run_on_copies(arguments, layouts, dims, floats)
        finally:
            read, written = (list(itertools.compress(tensors, which)) for which in self._accessed)
            torch._C._increment_version(written)
        count = len(tensors) - len(self.traced.interface.results)
        graphs.note_launch(name, read, written, tensors[:count], tensors[count:])

    def _run_on_copies(
        self,
        arguments: Sequence[Argument],
        layouts: Sequence[_Layout],
        dims: Sequence[int],
        floats: Sequence[float],
    ) -> None:
        """Of those arguments that the kernel cannot take where they lie."""
        tensors, constants = self._memory(arguments, layouts)
        spacings, strides, copied = self.arrange(tensors)
        copies = {group: placement.Copy(tensors[group[0]]) for group in copied}
        for group, copy in copies.items():
            for k in group:
                tensors[k] = copy.like(tensors[k])
        try:
            self._run(tensors, constants, layouts, [*dims, *strides, *bits(*floats)], spacings)
        finally:
            for group, copy in copies.items():
                if any(map(self._has_written, group)):
                    copy.write_back()

    def _memory(
        self, arguments: Sequence[Argument], layouts: Sequence[_Layout]
    ) -> tuple[list[torch.Tensor], Constants]:
        """A tensor for each argument, and the prepacked operands that may have any layout."""
        assert self.executable
        tensors, constants = list(map(outline, arguments)), {}
        is_native = self.executable.is_native and gpu_of(tensors) < 0
        for k, (argument, layout) in enumerate(zip(arguments, layouts)):
            if not isinstance(argument, Prepacked):
                continue
            is_exact = 0 < layout.size == tensors[k].nbytes and not _is_padded(tensors[k], layout)
            if is_native and is_exact and self.traced.tolerances is None:
                constants[k] = argument
            else:
                tensors[k] = argument._memory(None)
        return tensors, constants

    def _run(
        self,
        tensors: Sequence[torch.Tensor],
        constants: Constants,
        layouts: Sequence[_Layout],
        dims: Sequence[int],
        spacings: Spacings,
    ) -> None:
        assert self.executable
        traced, executable, addresses = self.traced, self.executable, []
        stagings: dict[tuple[int, ...], _Staging] = {}
        staged: dict[int, _Staging] = {}  # by the position of the argument
        short: list[tuple[int, int]] = []
        for k, (tensor, layout) in enumerate(zip(tensors, layouts)):
            if _is_padded(tensor, layout):
                stored, size = layout
                key = (tensor.data_ptr(), tensor.nbytes, size, *stored)  # aliases stay aliases
                staged[k] = stagings[key] = stagings.get(key) or _stage(tensor, stored, size)
                if size > (present := math.prod(stored) * tensor.element_size()):
                    short.append((k, present))
                tensor = staged[k].memory
            addresses.append(tensor.data_ptr())
        if short:
            executable = self._for_short_arguments(tuple(short))
        start = time.perf_counter()
        try:
            if (device := gpu_of(tensors)) >= 0:
                executable.on_gpu(addresses, tuple(dims), device, spacings)
            else:
                executable([*addresses, *dims], constants, spacings)
            seconds = time.perf_counter() - start
        finally:
            for k in filter(self._has_written, staged):
                staged[k].original.copy_(staged[k].mirror)
        if traced.simulates:
            self._timeline.record(start, seconds)
        if traced.tolerances is not None:
            goldens, traced.goldens = verification.take_goldens() or traced.goldens, ()
            reports.compare(tensors, goldens, traced.tolerances)


def prepare_results(traced: Traced) -> None:
    """Has a program that is to be compiled write all of its results, which are new memory."""
    if (count := len(traced.interface.results)) and not traced.runner:
        traced.function = results.run(traced.function, count)


def result_shapes(interface: Interface) -> list[list[Expr]]:
    """The shapes that torch sees."""
    types = [
        x.dtype for x in interface.parameters[len(interface.parameters) - len(interface.results) :]
    ]
    return [
        [*outer, scalar.ceil_divide(last, last_axis_factor(dtype))]
        for (*outer, last), dtype in zip(interface.results, types)
    ]


def _sees_as_it_is(parameter: Parameter, tensor: torch.Tensor) -> bool:
    """Whether the kernel's elements and axes are those of the tensor."""
    is_plain = parameter.format is ND and parameter.dtype not in NIBBLES
    is_as_wide = dtypes.bytes_of(parameter.dtype) == tensor.element_size()
    return is_plain and is_as_wide and parameter.fits(tensor.shape)


def _is_padded(tensor: torch.Tensor, layout: _Layout) -> bool:
    """Whether the kernel needs a larger copy of the tensor."""
    return layout.size > tensor.nbytes or math.prod(layout.shape) > tensor.numel()


def _checking_short(traced: Traced, short: Sequence[tuple[int, int]]) -> Executable:
    """A version for when the argument at each of these positions has only so many bytes."""
    buffers = [ref.buffer for ref in traced.function.params]
    present = {buffers[k]: size // buffers[k].dtype.size for k, size in short}
    packed = {b for b, p in zip(buffers, traced.interface.parameters) if p.dtype in NIBBLES}
    return Executable(shortfall.checked(traced.function, present, packed), traced.runner)


def _stage(tensor: torch.Tensor, shape: Sequence[int], size: int) -> _Staging:
    """A copy that is padded with zeros to `shape`, and then to `size` bytes."""
    item = tensor.element_size()
    box = [*(tensor.shape or [1]), item]
    padded = math.prod(shape) * item
    device = tensor.device if tensor.is_cuda else "cpu"
    memory = torch.zeros(max(size, padded), dtype=torch.uint8, device=device)
    mirror = memory[:padded].view(*shape, item)[tuple(map(slice, box))]
    original = (
        tensor.detach().reshape(-1, 1).view(torch.uint8).view(box) if tensor.numel() else mirror
    )
    return _Staging(memory, mirror.copy_(original), original)
