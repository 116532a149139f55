"""Runs a program as plain Python and as a kernel, and says how the two compare."""

import ast
import inspect
import itertools
import linecache
import os
import re
import signal
import sys
import types
from contextlib import contextmanager
from enum import Enum
from typing import NamedTuple

import pypto
from pypto.error import PassError, PyptoError, PyptoRtError
from python_programs import library, stand_in
from python_programs.statements import NEEDED
from python_programs.writer import is_call

_PYTHON_SECONDS, _KERNEL_SECONDS = 1, 30
_runs = itertools.count()


class Outcome(Enum):
    RIGHT = "right"
    JUSTIFIED_REFUSAL = "justified refusal"
    NO_ANSWER = "no answer in Python"
    WRONG_VALUE = "wrong value"
    UNJUSTIFIED_REFUSAL = "unjustified refusal"
    CRASH = "crash"


class Verdict(NamedTuple):
    """Findings with equal `outcome` and `kind` count as one fault, as far as can be told."""

    outcome: Outcome
    kind: str = ""
    detail: str = ""

    @property
    def is_finding(self):
        return self.outcome in (Outcome.WRONG_VALUE, Outcome.UNJUSTIFIED_REFUSAL, Outcome.CRASH)


class Hang(BaseException):
    """A run used up its time. The product cannot wrap this as it does an `Exception`."""


@contextmanager
def _time_limit(seconds):
    def give_up(*_):
        raise Hang(f"no result after {seconds} s of CPU time")

    previous = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@contextmanager
def _module(text, language):
    """Loads the text as a notebook loads a cell, and afterwards leaves no trace of it."""
    module = types.ModuleType(f"program{next(_runs)}")
    vars(module).update({k: v for k, v in vars(library).items() if not k.startswith("_")})
    module.pypto = language
    if language is stand_in:
        module.recorded = stand_in.jit
    file = f"<{module.__name__}>"
    linecache.cache[file] = (len(text), None, text.splitlines(True), file)
    sys.modules[module.__name__] = module
    try:
        exec(compile(text, file, "exec"), vars(module))
        yield module
    finally:
        del sys.modules[module.__name__]
        linecache.cache.pop(file, None)
        for name in re.findall(r"SETTING\d+", text):
            os.environ.pop(name, None)


def run(text, language, seconds=_KERNEL_SECONDS):
    """The logs of the calls that ended, and the exception that stopped the next one, if any."""
    logs = []
    try:
        with _time_limit(seconds), _module(text, language) as module:
            logs.extend(module.main())
    except (Exception, Hang) as error:
        return logs, error
    return logs, None


def judge(program, language=pypto):
    expected, error = run(program.text, stand_in, _PYTHON_SECONDS)
    if error:
        return Verdict(Outcome.NO_ANSWER, type(error).__name__, str(error))
    logs, error = run(program.text, language)
    for number, (wanted, got) in enumerate(zip(expected, logs), 1):
        if got != wanted:
            is_stale = number > 1 and _is_right_alone(program.text, number, wanted, language)
            kind = "stale" if is_stale else f"traced, with {program.excuse or 'no excuse'}"
            detail = f"Call {number} logs\n{got}\nbut in Python it logs\n{wanted}"
            return Verdict(Outcome.WRONG_VALUE, kind, detail)
    if error is None:
        return Verdict(Outcome.RIGHT, program.excuse or "")
    detail = f"Call {len(logs) + 1} raises {type(error).__name__}: {error}"
    if not _is_refusal(error):
        return Verdict(Outcome.CRASH, _gist(error), detail)
    if program.excuse:
        return Verdict(Outcome.JUSTIFIED_REFUSAL, program.excuse, detail)
    return Verdict(Outcome.UNJUSTIFIED_REFUSAL, _gist(error), detail)


def _is_right_alone(text, number, wanted, language):
    """Whether a call logs what it should once the calls before it are left out."""
    lines = text.splitlines(True)
    earlier = [position for position, line in enumerate(lines) if is_call(line)][: number - 1]
    alone = "".join(line for position, line in enumerate(lines) if position not in earlier)
    return run(alone, language)[0][:1] == [wanted]


def _is_refusal(error):
    """A refusal quotes a line, and is not a broken invariant in wraps."""
    return (
        isinstance(error, PyptoError)
        and not isinstance(error, PassError)
        # Only a launch can tell whether it reads a place on a path that left None there.
        and (not isinstance(error, PyptoRtError) or "Conflicted var" in str(error))
        and error.span is not None
        and not re.search("AssertionError|AttributeError|KeyError|RecursionError", str(error))
    )


def _gist(error):
    """The first line of a message, without the names, numbers and expressions of one program."""
    line = re.sub(r"ErrCode: \w+, ", "", f"{type(error).__name__}: {error}".splitlines()[0])
    names = r"`[^`]*`|'[^']*'|\b(\w*\d+|acc|count|given|offset|box|tmp)\b"
    parts, count = r"[\w.]*(\([^()]*\)|\[[^][]*\])|_\.\w+|__", 1
    line = re.sub(names, "_", line)
    while count:
        line, count = re.subn(parts, "_", line)
    return line[:120]


def reproducer(program, verdict):
    """A script that needs nothing from this package, and prints what each call logs."""
    parts = [
        re.sub(r"\n(?=def |class )", "\n\n", program.text.replace(NEEDED, "")),
        "for log in main():\n    print(log)\n",
    ]
    source = inspect.getsource(library)
    imports, definitions = [], []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            imports.append((node.names[0].asname or node.names[0].name, ast.unparse(node)))
        elif isinstance(node, ast.FunctionDef | ast.ClassDef) and _mentions(parts, node.name):
            definitions.append(inspect.getsource(getattr(library, node.name)))
    parts = definitions + parts
    head = [f"# {line}" for line in verdict.detail.splitlines()]
    head += [line for name, line in imports if _mentions(parts, name)]
    return "\n".join(head) + "\n\n" + "\n".join(parts)


def _mentions(texts, name):
    return any(re.search(rf"\b{name}\b", text) for text in texts)
