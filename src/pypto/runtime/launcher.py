"""Generates the function that serves repeated calls: a straight line of checks, then the launch.

Python objects are checked in Python, and tensors by native code that goes on to the kernel. For the
GPU back end, tensors too are checked in Python.
"""

from __future__ import annotations

import builtins
import copy
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pypto.frontend.jit.guards.builder import Check, generate
from pypto.ir.expr import MAX_EXTENT, Expr, Sym
from pypto.ir.tile import Strips
from pypto.language import dtypes, trace
from pypto.language.interface import Interface, Parameter
from pypto.language.tensor import Tensor
from pypto.passes.tile.strides import Spacings
from pypto.runtime import (
    bridge,
    bridge_strides,
    dlpack,
    executable,
    graphs,
    hooks,
    launcher_sizes,
    placement,
    threads,
)
from pypto.runtime.arguments import ND, gpu_of, last_axis_factor, seen_shape
from pypto.runtime.kernel import Kernel, result_shapes
from pypto.runtime.launcher_sizes import Axis, Sizes
from pypto.runtime.placement import Placement
from pypto.runtime.prepacked import Argument, Prepacked, outline

# Takes a call's positional and keyword arguments. Gives the call's value, or False to decline it.
Launcher = Callable[[tuple[Any, ...], dict[str, Any]], Any]


_NAMES = {
    "__builtins__": builtins,  # Python needs them to show a warning
    "adopt": dlpack.adopt,
    "bits": executable.bits,
    "bump": torch._C._increment_version,
    "empty": torch.empty,
    # Inductor's code allocates with this, which takes less than half the time.
    "empty_on_cpu": torch._C._dynamo.guards._empty_strided_cpu,  # type: ignore[attr-defined]
    "flipped": dlpack.flipped,
    "forward_ad": torch.autograd.forward_ad,
    "has_dense_rows": placement.has_dense_rows,
    "has_run": executable.has_run,
    "hooks": hooks,
    "idle": threads.idle,
    "is_concerned": graphs.is_concerned,
    "is_read_only": dlpack.is_read_only,
    "is_same_view": placement.is_same_view,
    "profiler": torch.autograd.profiler,
    "thread_count": torch.get_num_threads,
    "tracing": trace.active,
    **launcher_sizes.NAMES,
}
_CHECKING = """
def launch(args, kwargs):
    try:
        {setup}
        if not ({checks}):
            return False
        {guards}
        {allocations}
    except Exception:
        return False
    is_watched = hooks.observer or profiler._is_profiler_enabled or forward_ad._current_level >= 0
    {unconverted}
"""
# With no scratch on offer, `enter` only checks the tensors, and the general way does the rest.
_NATIVE = """
    status = enter(plan, [] if is_watched else idle, {threads}, {tensors}{floats})
    if status:
        if status == {bridge.UNSURE}:
            is_watched = is_watched or is_concerned(({read}), ({written}), ({sources}))
            status = enter(sure_plan, [] if is_watched else idle, {threads}, {tensors}{floats})
        if status == {bridge.OTHER_TENSORS}:
            return False
        if status == {bridge.NOT_RUN}:
            return general([{arguments}], floats=({floats}))
    {bump}
    return ({returned}) if not status or has_run(status, sites) else False
"""
_ON_GPU = """
    if not all(addresses) and any(t.numel() and not t.data_ptr() for t in [{tensors}]):
        return False
    if is_watched or not on_gpu or is_concerned(({read}), ({written}), ({sources})):
        return general([{arguments}], floats=({floats}))
    spacings, strides, copied = {placed}
    if copied:
        return general([{arguments}], floats=({floats}))
    {bump}
    on_gpu(addresses, ({dims}) + strides{bits}, device, spacings)
    return {returned}
"""


def _fits(parameter: Parameter, tensor: torch.Tensor) -> bool:
    """Whether the tensor has the declared shape, and the bytes for it."""
    has_axes = tensor.dim() > 0 or None not in parameter.shape
    has_bytes = tensor.element_size() >= dtypes.bytes_of(parameter.dtype)
    return has_axes and has_bytes and parameter.fits(seen_shape(tensor, parameter.dtype, ND))


def _sizes(parameter: Parameter, shape: Sequence[int]) -> list[int]:
    """The sizes that may follow this shape, as `bridge.tensor_words` takes them."""
    factors = [*[1] * (len(shape) - 1), last_axis_factor(parameter.dtype)]
    axes = zip(parameter.shape, shape, factors)
    return [-factor if declared is None else size for declared, size, factor in axes]


def _scaled(length: str, size: int) -> str:
    """What the kernel sees of a dynamic axis whose length in torch is the expression `length`."""
    return length if size == -1 else f"{-size} * {length}"


def _tie(zero: Expr, dims: Sequence[Sym]) -> bridge.Tie | None:
    """The tie that makes this expression zero, if it is so simple."""
    factors = {atoms[0]: c for atoms, c in zero.terms if len(atoms) == 1 and atoms[0] in dims}
    tied = next((dim for dim in dims if factors.get(dim) in (1, -1)), None)
    if not tied or len(factors) != len(zero.terms) or len(factors) > 2 or zero.scale > MAX_EXTENT:
        return None
    sign = -factors.pop(tied)
    source = next((dim for dim in dims if dim in factors), tied)
    factor = factors.get(source, 0)
    return bridge.Tie(dims.index(tied), dims.index(source), sign * factor, sign * zero.const)


class LauncherBuilder:
    def __init__(
        self, bound: inspect.BoundArguments, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._constants: dict[str, Any] = {"kept": [], **_NAMES}
        self._setup = ["[{}] = args".format(", ".join(f"a{k}" for k in range(len(args))))]
        self._setup += [f"a{k} = kwargs[{key!r}]" for k, key in enumerate(kwargs, len(args))]
        self.session = hooks.session  # the only one in which the launcher serves
        self._checks = [f"len(kwargs) == {len(kwargs)}" if kwargs else "not kwargs"]
        self.require(f"hooks.session is {self.session and self.constant(self.session)}")
        self._guards: list[str] = []
        self._allocations: list[str] = []  # They come last, so that a declined call makes none.
        self._floats: list[str] = []  # the variables in which the guards leave them
        self._tensors: list[str] = []
        self._prepacked: dict[int, str] = {}  # the variable of each such operand, by its position
        self._adopted: set[str] = set()
        self._models: list[torch.Tensor] = []
        self.require(f"hooks.is_nz is {self.constant(hooks.is_nz)}")
        self._arguments = self._spell(bound, len(args), [*kwargs])

    def _spell(self, bound: inspect.BoundArguments, count: int, keys: list[str]) -> dict[str, str]:
        """The expression that gives each parameter's value, in a call of the same form."""
        variables = [f"a{k}" for k in range(count + len(keys))]
        given = bound.signature.bind(*variables[:count], **dict(zip(keys, variables[count:])))
        spelt = {}
        for name, value in bound.arguments.items():
            match given.arguments.get(name):
                case None:
                    spelt[name] = self.constant(value)
                case str(variable):
                    spelt[name] = variable
                case tuple(packed):
                    spelt[name] = f"({', '.join(packed)},)"
                case packed:
                    self.require_equal("[*kwargs]", keys)  # The kernel can see their order.
                    spelt[name] = f"{{{', '.join(f'{k!r}: {x}' for k, x in packed.items())}}}"
        return spelt

    def constant(self, value: object) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def require(self, expression: str) -> None:
        self._checks.append(expression)

    def require_equal(self, expression: str, value: object) -> None:
        self.require(f"{expression} == {self.constant(copy.deepcopy(value))}")

    def require_guards(self, check: Check, fixed: Sequence[object]) -> None:
        """They get the `fixed` roots, and the arguments that `require_tensor` has not taken."""
        roots = *map(self.constant, fixed), *self._arguments.values()
        self._guards = [f"{name} = {root}" for name, root in zip(check.parameters, roots)]
        self._guards += check.lines
        self._floats = check.floats
        self._constants |= check.constants

    def require_absent(self, parameter: str) -> None:
        self.require(f"{self._arguments[parameter]} is None")

    def require_tensor(
        self, parameter: str, argument: object, tensor: Argument, ignores_tag: bool = False
    ) -> None:
        """The next argument must be like this one, which has `tensor`, but for its dynamic axes."""
        name, own = self._arguments.pop(parameter), f"t{len(self._tensors)}"
        if isinstance(argument, Tensor):
            self.require(f"type({name}) is {self.constant(Tensor)} and not tracing()")
            self.require_equal(f"{name}._declared[1:]", argument._declared[1:])
            self.require_equal(f"{name}._dynamic_axes", argument._dynamic_axes)
            self._setup.append(f"{own} = {name}._torch")
        elif argument is not tensor:
            self.require(f"type({name}) is {self.constant(type(argument))}")
            self._setup.append(f"{own} = adopt({name})")
            self.require_equal(f"flipped({own})", dlpack.flipped(outline(tensor)))
        else:
            own = name
            if isinstance(tensor, Prepacked):
                self.require(f"{name}._format is {self.constant(tensor._format)}")
            elif hooks.is_nz and not ignores_tag:
                self.require(f"hooks.is_nz({name}) == {hooks.is_nz(tensor)}")
        if isinstance(tensor, Prepacked):
            self.require(f"type({own}) is {self.constant(Prepacked)}")
            self._prepacked[len(self._tensors)], own = own, f"p{len(self._tensors)}"
            tensor = outline(tensor)
        self._tensors.append(own)
        self._adopted |= {own} - {name}
        self._constants["kept"].append(type(tensor))
        self._models.append(tensor)

    def is_ready(self, kernel: Kernel) -> bool:
        """Not while it awaits its native code, which the launcher would then never use."""
        code = kernel.executable
        is_awaited = code and code.is_native and code.variants(self.session).latest is None
        return kernel.uses_gpu(self._models) or not is_awaited

    def build(self, kernel: Kernel) -> Launcher:
        """For the aliases of the kernel's latest launch."""
        interface = kernel.traced.interface
        pairs = list(zip(interface.parameters, self._models))
        shapes = [_sizes(parameter, tensor.shape) for parameter, tensor in pairs]
        arguments = ", ".join(self._prepacked.get(k, x) for k, x in enumerate(self._tensors))
        sources = self._tensors[:] if interface.results else []
        placed = kernel.arrange(self._models)
        self._require_placement(placed)
        # Otherwise the launcher only recognises the call, and the general way checks and runs it.
        is_direct = (
            kernel.is_direct
            and not placed.copied
            and all(_fits(parameter, tensor) for parameter, tensor in pairs)
        )
        uses_gpu, results, ties = kernel.uses_gpu(self._models), [], []
        sizes = Sizes(self._setup, self._axes(interface, shapes) if is_direct else {})
        if is_direct:
            ties = self._require_sizes(interface, sizes, not uses_gpu)
            results = self._allocate_results(kernel, sizes, shapes)
            self._checks += sizes.static_checks(dict(zip(self._outlines(), shapes)))
        elif interface.broadcasts:
            self.require(f"{self.constant(kernel.suits)}([{', '.join(self._outlines())}])")
        variant = kernel.executable.variants(self.session).latest if kernel.executable else None
        # Another thread may have launched the kernel since, with other arguments prepacked.
        layouts = variant.loaded.layouts if variant else {}
        is_direct &= layouts.keys() <= self._prepacked.keys()
        if uses_gpu:
            unconverted = self._take_prepacked({})
            template, fields = self._on_gpu(kernel, sizes, shapes, is_direct)
        else:
            unconverted = self._take_prepacked(layouts)
            is_direct &= not variant or variant.pattern.spacings == placed.spacings
            template, fields = self._native(kernel, variant, shapes, ties, placed, is_direct)
        written = list(itertools.compress(self._tensors, kernel.written))
        self._checks += [f"not is_read_only({name})" for name in written if name in self._adopted]
        read = list(itertools.compress(self._tensors, kernel.read))
        changed = "".join(f"{name}, " for name in written if name not in results)
        returned = interface.returned(results, "None")
        self._constants["general"] = kernel.launch
        text = (_CHECKING + template).format(
            **fields,
            setup="; ".join(self._setup),
            checks=" and ".join(self._checks),
            guards="\n        ".join(self._guards),
            allocations="; ".join(self._allocations),
            unconverted=unconverted,
            tensors="".join(f"{name}, " for name in self._tensors),
            floats="".join(f"{name}, " for name in self._floats),
            arguments=arguments,
            bump=changed and f"bump(({changed}))",
            sources="".join(f"{name}, " for name in sources),
            returned=", ".join(returned) if isinstance(returned, tuple) else returned,
            read="".join(f"{name}, " for name in read),
            written="".join(f"{name}, " for name in written),
        )
        return generate(text, self._constants)

    def _require_placement(self, placed: Placement) -> None:
        """Leaves the rest to native code. A call that needs no copy must find its own launcher."""
        for k, spacing in enumerate(placed.spacings):
            if spacing and spacing.leader != k:
                self.require(f"is_same_view({self._tensors[spacing.leader]}, {self._tensors[k]})")
        for name, model in zip(self._tensors, self._models):
            if not (model.is_contiguous() or placement.has_dense_rows(model)):
                self.require(f"not has_dense_rows({name})")

    def _strides(self, kernel: Kernel, spacings: Spacings) -> list[int]:
        """The words with which native code checks the arguments that are not contiguous."""
        present = [k for k, x in enumerate(spacings) if not x or x.leader == k]
        present = [k for k in present if k not in self._prepacked]
        strided = [k for k in present if spacings[k]]
        written = list(kernel.written)
        for spacing in filter(None, itertools.compress(spacings, kernel.written)):
            written[spacing.leader] = True
        return bridge_strides.words(spacings, written, placement.rivals(strided, present, written))

    def _take_prepacked(self, layouts: Mapping[int, Strips]) -> str:
        """Gets the memory of each prepacked operand, and gives the statement for when one has none.

        An operand that is not yet in its layout is only checked, and the general way converts it.
        """
        for k, name in self._prepacked.items():
            self._setup.append(f"m{k} = {name}._layouts.get({self.constant(layouts.get(k))})")
            self._setup.append(f"{self._tensors[k]} = {name}._outline if m{k} is None else m{k}")
        missing = " or ".join(f"m{k} is None" for k in self._prepacked)
        return missing and f"is_watched = is_watched or {missing}"

    def _axes(self, interface: Interface, shapes: list[list[int]]) -> dict[Sym, Axis]:
        """Where each dynamic axis of the arguments is read."""
        names = self._outlines()
        return {
            dim: Axis(names[k], len(shapes[k]), axis, -shapes[k][axis])
            for dim, (k, axis) in zip(interface.dims, interface.dynamic_axes)
            if k < len(shapes)
        }

    def _outlines(self) -> list[str]:
        """Tensors of the arguments' shapes."""
        prepacked = {k: f"{name}._outline" for k, name in self._prepacked.items()}
        return [prepacked.get(k, name) for k, name in enumerate(self._tensors)]

    def _allocate_results(self, kernel: Kernel, sizes: Sizes, shapes: list[list[int]]) -> list[str]:
        """Makes new tensors the last arguments, and gives their variables."""
        interface, count = kernel.traced.interface, len(self._tensors)
        for parameter, shape, options in zip(
            interface.parameters[count:],
            result_shapes(interface),
            kernel.result_options(self._models),
        ):
            model = torch.empty([1] * len(shape), **options)
            dtype, lengths = self.constant(model.dtype), ", ".join(map(sizes.of, shape))
            if model.is_cpu:
                made = f"empty_on_cpu(({lengths},), ({', '.join(sizes.strides(shape))},), {dtype})"
            else:
                made = f"empty({lengths}, dtype={dtype}, device={self.constant(model.device)})"
            self._tensors.append(name := f"t{len(self._tensors)}")
            self._allocations.append(f"{name} = {made}")
            self._models.append(model)
            shapes.append(_sizes(parameter, [size.value or 0 for size in shape]))
        return self._tensors[count:]

    def _require_sizes(
        self, interface: Interface, sizes: Sizes, is_native: bool
    ) -> list[bridge.Tie]:
        """Requires the equalities and the same broadcasts. Gives those that native code checks."""
        ties, allocated = [], {*interface.dims} - sizes.axes.keys()
        for left, right, *_ in (x for x in interface.equalities if x.left.atom not in allocated):
            if is_native and (tie := _tie(left - right, interface.dims)):
                ties.append(tie)
            else:
                self.require(f"{sizes.of(left)} == {sizes.of(right)}")
        for broadcast in (x for x in interface.broadcasts if not x.is_compared):
            self.require(sizes.of(broadcast.condition(sizes.axes.keys())))
        return ties

    def _native(
        self,
        kernel: Kernel,
        variant: executable.Variant | None,
        shapes: list[list[int]],
        ties: Sequence[bridge.Tie],
        placed: Placement,
        is_direct: bool,
    ) -> tuple[str, dict[str, object]]:
        words = [
            word for model in zip(self._models, shapes) for word in bridge.tensor_words(*model)
        ]
        code = variant.code if variant and is_direct else bridge.Code()
        spacings = variant.pattern.spacings if variant and is_direct else ()
        strides = self._strides(kernel, spacings) if spacings else []
        enter, function = bridge.builtins().enter, kernel.traced.function
        first = len(function.params) + len(function.dims) + len(placed.strides)
        floats = range(first, first + len(self._floats))
        self._constants["kept"].append(variant)  # the plan has only the address of its code
        self._constants |= {
            "enter": executable.hosted(enter, function.sites) if function.callbacks else enter,
            "sites": function.sites,
            "plan": bridge.plan(code, words, ties, strides, floats, screens=True),
            "sure_plan": bridge.plan(code, words, ties, strides, floats),
        }
        count = "thread_count()" if variant and variant.loaded.uses_threads else 1
        return _NATIVE, {"bridge": bridge, "threads": count}

    def _on_gpu(
        self, kernel: Kernel, spelt: Sizes, shapes: list[list[int]], is_direct: bool
    ) -> tuple[str, dict[str, object]]:
        dims = []
        self._setup += self._allocations  # The results are checked here too.
        self._allocations = []
        for name, tensor, sizes in zip(self._tensors, self._models, shapes):
            own = spelt.shape(name, len(sizes))
            dims += [_scaled(x, size) for x, size in zip(own, sizes) if size < 0]
            self._checks += [
                f"type({name}) is {self.constant(type(tensor))}",
                f"{name}.dtype is {self.constant(tensor.dtype)}",
                f"{name}.device == {self.constant(tensor.device)}",
                f"{name}.is_contiguous() is {tensor.is_contiguous()} and not {name}.is_neg()",
                *(f"{x} == {size}" for x, size in zip(own, sizes) if size >= 0),
            ]
        self._setup.append(f"addresses = [{', '.join(f'{x}.data_ptr()' for x in self._tensors)}]")
        is_direct &= not kernel.traced.function.callbacks
        self._constants["on_gpu"] = is_direct and kernel.executable and kernel.executable.on_gpu
        self._constants["device"] = gpu_of(self._models)
        placed = self.constant(Placement())
        if any(map(placement.is_strided, self._models)):
            placed = f"{self.constant(kernel.place)}([{', '.join(self._tensors)}])"
        bits = f" + bits({', '.join(self._floats)})" if self._floats else ""
        return _ON_GPU, {"dims": "".join(f"{x}, " for x in dims), "placed": placed, "bits": bits}
