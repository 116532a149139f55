"""The Ascend chip that a program believes itself to be on."""

from dataclasses import dataclass

from pypto.error import FeError

__all__ = ["platform"]

_ARCHITECTURES = ("DAV_1001", "DAV_2201", "DAV_3510")


@dataclass
class Platform:
    """`npuarch` names the chip. Programs branch on it; no feature of the compiler does."""

    npuarch: str = "DAV_2201"

    def __setattr__(self, name: str, value: object) -> None:
        if name == "npuarch" and value not in _ARCHITECTURES:
            raise FeError(ValueError(f"npuarch must be one of {_ARCHITECTURES}, got {value!r}"))
        super().__setattr__(name, value)


platform = Platform()
