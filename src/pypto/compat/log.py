"""Log messages."""

import sys
from collections.abc import Callable

from pypto.compat import config
from pypto.error import FeError
from pypto.language.calls import public
from pypto.language.enums import LogLevel

__all__ = [
    "get_log_level",
    "log_debug",
    "log_error",
    "log_event",
    "log_fatal",
    "log_info",
    "log_warn",
    "set_log_level",
]

_LEVEL = "log.level"

config.set_global_config(_LEVEL, LogLevel.WARN)


@public
def set_log_level(level: LogLevel) -> None:
    """Shows only the messages of at least this severity."""
    if not isinstance(level, LogLevel):
        raise FeError(TypeError(f"expected a LogLevel, got {level!r}"))
    config.set_global_config(_LEVEL, level)


def get_log_level() -> LogLevel:
    """The least severity that is shown."""
    level: LogLevel = config.get_global_config(_LEVEL)
    return level


def _logger(level: LogLevel) -> Callable[..., None]:
    def log(message: object = "", *values: object) -> None:
        if level.value >= get_log_level().value:
            print(f"[{level.name}]", message, *values, file=sys.stderr)

    log.__name__ = log.__qualname__ = f"log_{level.name.lower()}"
    log.__doc__ = f"Prints the values to the standard error, if the log level admits `{level}`."
    return public(log)


log_debug = _logger(LogLevel.DEBUG)
log_info = _logger(LogLevel.INFO)
log_warn = _logger(LogLevel.WARN)
log_error = _logger(LogLevel.ERROR)
log_fatal = _logger(LogLevel.FATAL)
log_event = _logger(LogLevel.EVENT)
