"""The enumerations that operations and options take."""

import enum
from typing import TYPE_CHECKING, Any

from pypto.error import suggestion

__all__ = [
    "DYN", "DYNAMIC", "ROUND_DOWN", "ROUND_UP", "STATIC", "AtomicRMWMode", "AtomicType",
    "CachePolicy", "CastMode", "CompStage", "ConvReLuType", "DequantScaleRoundingMode",
    "LogBaseType", "LogLevel", "OpType", "OutType", "PassConfigKey", "PrecisionType", "ReLuType",
    "ReduceMode", "RunMode", "SatStatus", "SaturationMode", "ScatterMode", "StatusType",
    "TileOpFormat", "TopKAlgo", "TransMode",
]  # fmt: skip


class _EnumType(enum.EnumType):
    if not TYPE_CHECKING:  # A type checker would accept any member.

        def __getattr__(cls, name):
            members = vars(cls).get("_member_map_", {})
            if name in members:
                return members[name]
            advice = "" if name.startswith("_") else suggestion(name, members)
            raise AttributeError(f"{cls.__name__} has no member {name!r}{advice}")


class Enum(enum.Enum, metaclass=_EnumType):
    """Members print as `Class.NAME`, convert with `int`, and are true even at 0."""

    # Launches hash dtypes and formats, and the inherited hash is written in Python.
    __hash__ = object.__hash__

    def __int__(self) -> int:
        return int(self.value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class TileOpFormat(Enum):
    """The storage layout on Ascend. Logical indexing is the same in both."""

    TILEOP_ND = 0
    TILEOP_NZ = 1


class CastMode(Enum):
    """How `cast` rounds."""

    CAST_NONE = 0
    CAST_RINT = 1
    CAST_ROUND = 2
    CAST_FLOOR = 3
    CAST_CEIL = 4
    CAST_TRUNC = 5
    CAST_ODD = 6


class SaturationMode(Enum):
    """Whether `cast` clamps to the range of the result."""

    ON = 0
    OFF = 1


class PrecisionType(Enum):
    """Which of Ascend's implementations of a function to use."""

    INTRINSIC = 0
    HIGH_PRECISION = 1


class OpType(Enum):
    """A comparison."""

    EQ = 0
    NE = 1
    LT = 2
    LE = 3
    GT = 4
    GE = 5


class OutType(Enum):
    """Whether a comparison gives a byte or a bit for each element."""

    BOOL = 0
    BIT = 1


class ScatterMode(Enum):
    """How a scatter combines a new value with the old one."""

    NONE = 0
    ADD = 1
    MULTIPLY = 2


class TopKAlgo(Enum):
    """The algorithm of `topk` on Ascend."""

    MERGE_SORT = 0
    RADIX_SELECT = 1


class ReLuType(Enum):
    """The activation after a matrix product."""

    NO_RELU = 0
    RELU = 1


class ConvReLuType(Enum):
    """The activation after a convolution."""

    NO_RELU = 0
    RELU = 1


class TransMode(Enum):
    """How a matrix product rounds FP32 operands to TF32."""

    CAST_NONE = 0
    CAST_RINT = 1
    CAST_ROUND = 2


class AtomicRMWMode(Enum):
    """How an atomic update combines a new value with the old one."""

    ADD = 0
    MAX = 1
    MIN = 2


class AtomicType(Enum):
    """Whether a remote write replaces or adds."""

    SET = 0
    ADD = 1


class ReduceMode(Enum):
    """How partial results are combined."""

    ATOMIC_ADD = 0


class DequantScaleRoundingMode(Enum):
    """Which way `quant_mx` rounds a scale to a power of two."""

    ROUND_UP = 0
    ROUND_DOWN = 1


class CachePolicy(Enum):
    """A hint about the use of Ascend's cache for a tensor."""

    PREFETCH = 0
    NONE_CACHEABLE = 1


class LogBaseType(Enum):
    """The base of a logarithm."""

    LOG_E = 0
    LOG_2 = 1
    LOG_10 = 2


class SatStatus(Enum):
    """Whether some conditions can hold together."""

    SAT = 0
    UNSAT = 1
    UNKNOWN = 2


class RunMode(enum.IntEnum, metaclass=_EnumType):
    """Where Ascend would run a kernel. Here both compute real results."""

    NPU = 0
    SIM = 1

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"RunMode.{self.name}"

    __str__: Any = __repr__


class CompStage(Enum):
    """Where compilation stops. A kernel runs only with `ALL_COMPLETE`."""

    ALL_COMPLETE = 0
    TENSOR_GRAPH = 1
    TILE_GRAPH = 2
    EXECUTE_GRAPH = 3
    CODEGEN_INSTRUCTION = 4
    CODEGEN_BINARY = 5


class StatusType(Enum):
    """Marks an axis in an annotation. `DYN` is a distinct member that means `DYNAMIC`."""

    DYN = "DYN"
    DYNAMIC = "DYNAMIC"
    STATIC = "STATIC"


class LogLevel(Enum):
    """The severity of a log message."""

    DEBUG = 0
    INFO = 1
    WARN = 2
    ERROR = 3
    FATAL = 4
    EVENT = 5
    NONE = 6


class PassConfigKey(Enum):
    """A switch of one of Ascend's compiler passes."""

    KEY_DUMP_GRAPH = 0


DYN, DYNAMIC, STATIC = StatusType.DYN, StatusType.DYNAMIC, StatusType.STATIC
ROUND_UP, ROUND_DOWN = DequantScaleRoundingMode.ROUND_UP, DequantScaleRoundingMode.ROUND_DOWN
