"""`pypto.explain` and `pypto.profile`, which the commands of those names use too."""

from pypto.tools.performance.explainer import explain
from pypto.tools.performance.profiler import profile

__all__ = ["explain", "profile"]
