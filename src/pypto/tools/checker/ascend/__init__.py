"""The rules of Ascend hardware. They come from published limits, and have not met a card."""

from pypto.tools.checker.ascend.rules import Ascend

__all__ = ["Ascend"]
