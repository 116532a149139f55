"""Lets a long kernel be stopped, as by Ctrl-C.

Each iteration of a loop that may be long burns fuel, by its estimated cost. Only an empty tank
costs a call, which looks at the clock and now and then lets the host handle its signals.
"""

from pypto.backends.cpu import context
from pypto.backends.cpu.loop import Routine, Value
from pypto.backends.cpu.loop.printer import Module
from pypto.backends.cpu.target import Target
from pypto.ir.types import Type

PERIOD = 100_000_000  # between polls, in nanoseconds
TANK = 2**20  # in estimated cycles

_TIME_UTC = 1


def nanoseconds(r: Routine) -> Value:
    """The wall clock, which alone has one name and one number on every system."""
    time = r.stack(16)
    r.call("timespec_get", time, _TIME_UTC)
    return r.load(Type.I64, 1, time) * 10**9 + r.load(Type.I64, 1, time, 8)


def burn(own: Value, cycles: int) -> Value:
    """Whether the launch goes on."""
    r = own.routine
    fuel = r.load(Type.I64, 1, own, context.FUEL) - min(cycles, TANK)
    r.store(fuel, own, context.FUEL)
    status = r.cell(context.DONE)
    with r.when(fuel < 0):
        status.value = r.call("checkpoint", own)
    return status.value.eq(context.DONE)


def build(target: Target) -> Module:
    """`checkpoint(context)` gives the status of the launch. A failed one gets no more fuel."""
    r = Routine("checkpoint", target, is_hot=False)
    own = r.param()
    caller, poll = (r.load(Type.I64, 1, own, word) for word in (context.CALLER, context.POLL))
    with r.when(r.atomic("load", caller + context.STATUS).eq(context.DONE)):
        r.store(TANK, own, context.FUEL)
        with r.when(poll.ne(0) & own.eq(caller)):
            period = nanoseconds(r) / PERIOD
            with r.when(period.ne(r.load(Type.I64, 1, own, context.POLLED))):
                r.store(period, own, context.POLLED)
                r.call(poll, own)
    r.result = r.atomic("load", caller + context.STATUS)
    module = Module()
    module.add(r, export=True)
    return module
