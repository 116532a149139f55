"""Every environment variable that the package `pypto` reads."""

import functools
import os
import shlex
import socket
from datetime import datetime
from pathlib import Path


def _choice(name: str, *allowed: str) -> str:
    """The variable's value, or the first of `allowed` when it is unset or empty."""
    value = os.environ.get(name, "").strip().lower() or allowed[0]
    if value not in allowed:
        raise ValueError(f"{name}={value!r} is not one of: {', '.join(allowed)}")
    return value


def backend() -> str:
    return _choice("PYPTO_BACKEND", "cpu", "interpreter", "gpu")


def triton_interprets() -> bool:
    """Triton's own switch, with which the GPU back end takes CPU tensors."""
    return os.environ.get("TRITON_INTERPRET", "").strip().lower() in ("1", "true", "on")


def debug() -> bool:
    """Whether a jit kernel runs as its Python does, with real values."""
    return _choice("PYPTO_DEBUG", "0", "1") == "1"


def cpu() -> str:
    """The widest instruction set that generated code may use."""
    return _choice("PYPTO_CPU", "native", "avx512", "avx2", "baseline")


def cache_dir() -> Path:
    if chosen := os.environ.get("PYPTO_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs  # not above, so that `make gpu-check` runs where it is not installed

    return platformdirs.user_cache_path("openpto")


def peer_timeout() -> float:
    """The seconds for which a distributed kernel waits for another rank."""
    text = os.environ.get("PYPTO_PEER_TIMEOUT", "").strip() or "300"
    if not (text.replace(".", "", 1).isdecimal() and 0 < float(text) <= 1e6):
        raise ValueError(f"PYPTO_PEER_TIMEOUT={text!r} is not a number of seconds up to a million")
    return float(text)


def verify_ir() -> bool:
    """Whether the IR is verified after every pass, as the tests do."""
    return _choice("PYPTO_VERIFY_IR", "0", "1") == "1"


def colour() -> bool:
    return not os.environ.get("NO_COLOR")


def c_compiler() -> list[str]:
    """The command that links kernels for the C++ front end."""
    return shlex.split(os.environ.get("CC") or "cc")


def output_folder() -> str:
    """The folder for this process's logs and traces. Whoever writes there creates it."""
    work = os.environ.get("ASCEND_WORK_PATH")
    base = os.environ.get("TILE_FWK_OUTPUT_DIR") or (Path(work, "pypto") if work else "output")
    return os.path.abspath(Path(base, _run_name(os.getpid())))


@functools.cache
def _run_name(pid: int) -> str:
    return f"output_{datetime.now():%Y%m%d_%H%M%S_%f}_{pid}_{socket.gethostname()}"
