"""What a failed `Check` means, and the error that it becomes when the launch has ended."""

from collections.abc import Sequence
from typing import NamedTuple

from pypto.error import PyptoRtError, RtAssertionError, Span
from pypto.ir import messages
from pypto.ir import tile as ir

_ADVICE = {
    "index": "check the indices; mark unused ones with -1, or leave them out of the valid shape",
    "view": "check the data that gives the offset, or give an unused view an empty valid_shape",
    "store": "check the offsets and the size of the target, or narrow the source's valid shape",
    "argument": "pass a tensor of the declared size, or declare the axis as -1",
    "number": "cast the tensor to a dtype that holds it",
    "assertion": "check the arguments against the kernel's own assertion",
}


class Fault(NamedTuple):
    """The operands of a check that has failed. Native code reports them as three I64s."""

    site: int
    index: int  # type: ignore[assignment]
    size: int

    def describe(self, sites: Sequence[ir.Site]) -> tuple[str, str]:
        """Gives the message and the advice."""
        site = sites[self.site]
        if site.kind == "assertion":
            values = messages.unpacked(site.subject, (self.index, self.size))
            return messages.filled(site.subject, values), _ADVICE[site.kind]
        if site.kind == "value":
            text, _, advice = site.subject.partition("\nhelp: ")
            return text, advice
        text = f"index {self.index} is out of range for {site.subject}, whose size is {self.size}"
        if site.kind == "number":
            text = f"{self.index} is outside the range of {site.subject}"
        return f"{site.op}: {text}", _ADVICE[site.kind]

    def error(self, sites: Sequence[ir.Site]) -> PyptoRtError:
        site = sites[self.site]
        if site.kind == "assertion":
            return failed_assertion(self.describe(sites)[0], site.position)
        cause = {"number": OverflowError, "value": ValueError}.get(site.kind, IndexError)
        error = PyptoRtError(cause("\nhelp: ".join(self.describe(sites))))
        return error.at(Span(*site.position)) if site.position else error


def failed_assertion(text: str, position: ir.Position | None) -> PyptoRtError:
    error = RtAssertionError(AssertionError(text))
    return error.at(Span(*position)) if position else error
