"""Assertions about scalars that only a launch knows."""

from __future__ import annotations

import re
from collections.abc import Callable

from pypto.ir import faults, messages, scalar
from pypto.ir.builder import user_position
from pypto.ir.expr import ONE, Expr
from pypto.ir.tile import Site
from pypto.language import symbolic
from pypto.language.extensions import Extension
from pypto.language.symbolic import NotConcrete, SymbolicScalar
from pypto.language.trace import Trace


def require(now: Trace, test: SymbolicScalar, message: Callable[[], object], source: str) -> None:
    """Makes a launch fail if it gets here while `test` is zero.

    `source` stands in for a message that cannot be made now, such as `hex(n)`.
    """
    now.uses(Extension.ASSERTION)
    if (condition := scalar.truth(now.visible(test._expr))) is ONE:
        return
    if symbolic.reveal.get()(condition) == 0:  # The kernel runs as it is traced.
        raise faults.failed_assertion(str(message()), user_position())
    text, shown = _quoting(message, source)
    site, shown = Site("assertion", "", text, user_position()), [*map(now.visible, shown)]
    if not now.depth and all(e.syms <= {*now.builder.dims} for e in (condition, *shown)):
        now.axes.require(condition, site, shown)
    else:
        now.builder.check(site, [1 - condition], *messages.packed(text, shown))


def interpolated(template: str, values: object) -> str:
    """`template % values` in a message, where `%d` may show a run-time scalar too."""
    try:
        return template % values
    except NotConcrete:
        return re.sub("(%%)|%[di]", lambda match: match[1] or "%s", template) % values


def _quoting(message: Callable[[], object], source: str) -> tuple[str, list[Expr]]:
    """The message, with a marker for each run-time scalar that it shows; and those scalars."""
    numbers: dict[Expr, int] = {}

    def quote(value: SymbolicScalar, spec: str) -> str:
        format(0, spec)  # A wrong format is to fail now, and not in place of the assertion.
        return messages.marker(
            numbers.setdefault(value._expr, len(numbers)), spec, str(value._term)
        )

    token = symbolic.quote.set(quote)
    try:
        return str(message()), [*numbers]
    except Exception:  # Python would not have evaluated it while the assertion holds.
        return source, []
    finally:
        symbolic.quote.reset(token)
