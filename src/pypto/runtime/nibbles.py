"""Arguments of 4-bit types that share memory.

A kernel works on an unpacked copy of each, so two that are one tensor must be given one copy.
"""

from collections.abc import Sequence

from pypto.error import PyptoRtError
from pypto.frontend.traced import Traced
from pypto.ir import rewriting
from pypto.passes.tile import aliasing
from pypto.runtime.executable import Executable


class SharedCopies:
    def __init__(self, traced: Traced) -> None:
        self._traced = traced
        self._variants: dict[tuple[tuple[int, int], ...], Executable] = {}

    def executable(self, plain: Executable, spans: Sequence[tuple[int, int]]) -> Executable:
        """What to run on arguments that lie at these (start, stop) addresses."""
        traced, copies, pairs = self._traced, self._traced.copies, []
        for a, b in sorted(aliasing.overlapping(spans)):
            if copies.keys() & {a, b} and (plain.written[a] or plain.written[b]):
                if spans[a] != spans[b] or not copies.keys() >= {a, b}:
                    names = (repr(traced.function.params[k].buffer.name) for k in (a, b))
                    text = (
                        "a 4-bit argument can share memory only with another that is just as long"
                    )
                    raise PyptoRtError(ValueError(f"{' and '.join(names)} overlap, but {text}"))
                pairs.append((a, b))
        if not pairs:
            return plain
        if (key := tuple(pairs)) not in self._variants:
            merged = {copies[k]: copies[spans.index(spans[k])] for pair in pairs for k in pair}
            function = rewriting.renamed(traced.function, merged)
            self._variants[key] = Executable(function, traced.runner)
        return self._variants[key]
