"""What a failed `Check` means, and the error that it becomes when the launch has ended."""

from collections.abc import Sequence
from typing import NamedTuple

from pypto.error import PyptoRtError, Span
from pypto.ir import tile as ir

_ADVICE = {
    "index": "check the indices; mark unused ones with -1, or leave them out of the valid shape",
    "view": "check the data that gives the offset, or give an unused view an empty valid_shape",
    "store": "check the offsets and the size of the target, or narrow the source's valid shape",
    "argument": "pass a tensor of the declared size, or declare the axis as -1",
}


class Fault(NamedTuple):
    """The operands of a check that has failed. Native code reports them as three I64s."""

    site: int
    index: int  # type: ignore[assignment]
    size: int

    def describe(self, sites: Sequence[ir.Site]) -> tuple[str, str]:
        """Gives the message and the advice."""
        site = sites[self.site]
        text = f"index {self.index} is out of range for {site.subject}, whose size is {self.size}"
        return f"{site.op}: {text}", _ADVICE[site.kind]

    def error(self, sites: Sequence[ir.Site]) -> PyptoRtError:
        error = PyptoRtError(IndexError("\nhelp: ".join(self.describe(sites))))
        position = sites[self.site].position
        return error.at(Span(*position)) if position else error
