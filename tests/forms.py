"""Runs one body, written against tensors, in each front end."""

import inspect

import pypto

FORMS = ["jit", "old jit", "recording"]


def run(form, body, *tensors, dynamic=()):
    """Calls `body` on `tensors`. Those at the positions in `dynamic` have a dynamic first axis."""
    if form == "recording":
        wrapped = [
            pypto.from_torch(t, dynamic_axis=[0] if k in dynamic else None)
            for k, t in enumerate(tensors)
        ]
        with pypto.function(body.__name__, *wrapped):
            body(*wrapped)
        pypto.runtime._device_run_once_data_from_host(*wrapped)
        return
    body.__annotations__ = {
        name: pypto.Tensor([pypto.DYNAMIC, ...] if k in dynamic else [...])
        for k, name in enumerate(inspect.signature(body).parameters)
    }
    pypto.jit(body, new_ir=form == "jit")(*tensors)
