"""Runs torch's own samples of every operator (`OpInfo`, dense FP32) on the npu and on the CPU.

Values, gradients, the `out=` form and the in-place form are compared, and so is the refusal of
bad input. An operator that does not agree must be in `disagreements.toml`, and no other may.
This is a program of its own, because importing the samples changes torch's global settings.
"""

import argparse
import faulthandler
import itertools
import sys
import tomllib
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from torch_npu._device import state

state._SALT = 0  # the samples seed torch themselves, and both devices must then draw alike

DEVICE = "npu:0"
LEAST_AGREEMENT = 0.9


def moved(values, device):
    """Copies whole storages, so that strides, offsets and sharing are kept."""
    storages = {}

    def move(x):
        if isinstance(x, (str, torch.device)) and str(x) == "cpu":
            return type(x)(device)
        if isinstance(x, slice):
            return slice(move(x.start), move(x.stop), move(x.step))
        if not isinstance(x, torch.Tensor):
            return x
        if x.layout is not torch.strided:
            return x.detach().to(device)
        if (key := id(x.untyped_storage())) not in storages:
            data = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage())
            storages[key] = data.to(device, copy=True).untyped_storage()
        y = torch.empty(0, dtype=x.dtype, device=device)
        y.set_(storages[key], x.storage_offset(), x.shape, x.stride())
        return y.requires_grad_(x.requires_grad)

    return tree_map(move, values, is_leaf=lambda x: isinstance(x, torch.Size))


def tensors(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def call(function, inputs, **more):
    torch.manual_seed(0)  # the device's generator then draws what the CPU's does
    first, args, kwargs = inputs
    return function(first, *args, **kwargs, **more)


def value(op, inputs):
    with torch.no_grad():
        return call(op, inputs), tensors(inputs)


def gradient(op, inputs):
    outputs = [y for y in tensors(call(op, inputs)) if y.requires_grad]
    leaves = [x for x in tensors(inputs) if x.requires_grad]
    weights = [torch.linspace(1, 2, y.numel()).view(y.shape).to(y) for y in outputs]
    return torch.autograd.grad(outputs, leaves, weights, allow_unused=True)


def out(op, inputs):
    with torch.no_grad():
        empty = tree_map(lambda y: y.new_empty(0), call(op, inputs))
        call(op, inputs, out=empty)
    return empty


def in_place(op, inputs):
    with torch.no_grad():
        call(op.inplace_variant, inputs)
    return inputs[0]


def forms(op):
    yield value
    yield from [gradient] * op.supports_autograd
    yield from [out] * op.supports_out
    yield from [in_place] * (op.inplace_variant is not None)


def compare(form, op, sample):
    """The outcome, and its details."""
    inputs = sample.input, sample.args, sample.kwargs
    on_cpu = moved(inputs, "cpu")
    try:
        expected = form(op, on_cpu)
    except Exception:
        return "unsuited", ""  # this form of the operator, to this sample
    try:
        actual = form(op, moved(inputs, DEVICE))
    except Exception as error:
        return "raises", f"{form.__name__}: {error!r}"
    try:
        for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            if "empty" in op.name.split("_") and isinstance(a, torch.Tensor):  # it has no values
                assert (a.shape, a.stride(), a.dtype) == (b.shape, b.stride(), b.dtype)
            elif isinstance(a, torch.Tensor):
                # The device sums products in its own order, and long chains of them cancel.
                rtol = 1e-3 if form is gradient else 1e-4
                torch.testing.assert_close(a.cpu(), b, equal_nan=True, rtol=rtol, atol=1e-4)
            else:
                assert a == b or (a != a and b != b), f"{a} is not {b}"
    except (AssertionError, ValueError) as error:
        return "differs", f"{form.__name__}: {error}"
    return "agrees", ""


def accepts(op, sample, device):
    try:
        call(op, moved((sample.input, sample.args, sample.kwargs), device))
    except Exception:
        return False
    return True


def outcomes(op, limit):
    samples = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)
    for sample, form in itertools.product(itertools.islice(samples, limit), forms(op)):
        yield compare(form, op, sample)
    for bad in itertools.islice(op.error_inputs("cpu") if op.error_inputs_func else (), limit):
        if not accepts(op, bad.sample_input, "cpu") and accepts(op, bad.sample_input, DEVICE):
            yield "differs", f"accepts what the CPU refuses: {bad.error_regex}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the operators; by default all")
    parser.add_argument("--every", type=int, default=1, help="take only every n-th operator")
    parser.add_argument("--samples", type=int, help="the most samples of each")
    parser.add_argument("--verbose", action="store_true", help="name each operator as it starts")
    options = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    groups = tomllib.loads(Path(__file__).with_name("disagreements.toml").read_text("utf-8"))
    known = {
        name: outcome
        for outcome, reasons in groups.items()
        for reason in reasons
        for name in reason["operators"]
    }
    ops = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]
    ops = [op for op in ops if not op.name.startswith("jiterator")]  # which are CUDA's alone
    ops = [op for op in ops if op.full_name in options.names or not options.names]
    ops = ops[:: options.every]
    agreeing = compared = surprises = 0
    for op in ops:
        if options.verbose:
            print(op.full_name, flush=True)
        results = list(outcomes(op, options.samples))
        compared += sum(outcome != "unsuited" for outcome, _ in results)
        found = {k: details for k, details in results if k in ("raises", "differs")}
        if not found and ("agrees", "") not in results:
            found["untried"] = "no sample ran on the CPU"
        agreeing += not found and op.full_name not in known
        for outcome, details in found.items():
            if outcome != known.get(op.full_name):
                print(f"{op.full_name} {outcome}: {' '.join(details.split())[:240]}", flush=True)
                surprises += 1
        if op.full_name in known and not found and options.samples is None:
            print(f"{op.full_name} agrees, but is listed")
            surprises += 1
    print(f"{agreeing} of {len(ops)} operators agree, in {compared} calls; {surprises} surprises")
    return surprises > 0 or agreeing < LEAST_AGREEMENT * len(ops)


if __name__ == "__main__":
    sys.exit(main())
