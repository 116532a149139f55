"""What either front end hands to the runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pypto.error import FeError
from pypto.ir import tile as ir
from pypto.language import observing, verification
from pypto.language.enums import CompStage, RunMode
from pypto.language.interface import Interface
from pypto.language.options import option
from pypto.language.parameters import Parameters
from pypto.language.trace import Trace, Use


@dataclass(eq=False)
class Traced:
    """A kernel, with the options that held when its trace ended."""

    function: ir.Function
    interface: Interface
    runs: bool
    refusal: FeError | None
    simulates: bool
    tolerances: tuple[float, ...] | None  # relative and absolute, if verification is on
    goldens: verification.Goldens
    extensions: Sequence[Use]
    floats: Sequence[float]  # the values of `function.floats` in the call that was traced
    dialect: str
    runner: ir.Runner | None = None  # stands in for the back end, under a tool
    # Which parameters the latest launch read and which it wrote, if only the runner can tell.
    accesses: tuple[Sequence[bool], Sequence[bool]] | None = None
    # That runner calls this before it first writes a parameter, so that the launch can refuse.
    screen_writes: Callable[[Sequence[bool]], None] = lambda written: None

    @staticmethod
    def finish(trace: Trace, name: str, parameters: Parameters) -> Traced:
        parameters.write_back()
        verifies = option("verify", "enable_pass_verify")
        traced = Traced(
            trace.finish(name),
            parameters.interface(),
            runs=option("host", "compile_stage") == CompStage.ALL_COMPLETE.value,
            refusal=trace.refusal,
            simulates=option("runtime", "run_mode") == RunMode.SIM
            or bool(option("platform", "enable_cost_model")),
            tolerances=tuple(option("verify", "pass_verify_error_tol")) if verifies else None,
            goldens=verification.take_goldens(),
            extensions=trace.extensions,
            floats=[*trace.builder.floats.values()],
            dialect=trace.dialect,
        )
        if observing.observer:
            observing.observer.finish(traced)
        return traced
