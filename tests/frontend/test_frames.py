"""Repeating the block of a `with` statement.

This depends on the version of Python, so the file also runs by itself, with no package installed.
"""

import contextlib
import pathlib
import runpy
import sys
import textwrap
import warnings

SOURCE = pathlib.Path(__file__).parents[2] / "src/pypto/frontend/recording/frames.py"
frames = runpy.run_path(str(SOURCE))


class Thrice:
    """Has its block run three times, and notes what happens in `log`."""

    def __init__(self, log):
        self.log, self.passes, self.repeater = log, 0, None

    def __enter__(self):
        frame = sys._getframe(1)
        if block := frames["with_block"](frame, frame.f_lasti):
            values = dict(frames["variables"](frame))
            self.repeater = frames["Repeater"](frame, block, values, self.again)
        else:
            self.log.append("refused")
        return self

    def again(self):
        self.passes += 1
        return self.passes < 3

    def __exit__(self, *exception):
        if self.repeater:
            self.repeater.stop()
            if self.repeater.error:
                raise self.repeater.error


HEADERS = [
    "with Thrice(log):",
    "with Thrice(log) as f:",
    "with Thrice(\n    log,\n) as f:",
    "with Thrice(log) as box.item:",
    "with other(), Thrice(log):",
    "with Thrice(log) as f, other(1) as g, other((1, 2)) as (a, b):",
    "with Thrice(log), other(\n    1\n) as g:",
    "with Thrice(\n    log\n) as f, other() as g:",
    "with (\n    other(),\n    Thrice(log) as f,\n    other() as g,\n    other(),\n):",
    "with Thrice(log), \\\n    other(), other():",
]
BODIES = [
    "n += 1\nlog.append(n)",
    "for k in range(2):\n    n += k\nlog.append(n)",
    "while n < 1:\n    n += 1\nelse:\n    log.append(n)",
    "if n == 0:\n    log.append(n := 1)\nelse:\n    never = 1",
    "try:\n    n += 1\n    raise KeyError\nexcept KeyError as error:\n    log.append(n)",
    "with other():\n    n += 1\nwith other():\n    log.append(n)",
    "n = (\n    n\n    + 1\n)\nlog.extend(\n    [n for _ in range(1)]\n)",
    "def late():\n    return n\nn += 1\nlog.append(late())",
    "".join(f"v{k} = {k}.5\n" for k in range(300)) + "n += 1\nlog.append(n)",
]
PLACES = [
    "{}",
    "def run():\n{}\nrun()",
    "class Holder:\n{}",
    "def run():\n  for _ in range(1):\n   with other():\n{}\nrun()",
    "def run():\n{}\n    yield\nlist(run())",
]


def execute(text):
    log = []
    names = {"Thrice": Thrice, "other": contextlib.nullcontext, "log": log, "box": Thrice(log)}
    before = sys.gettrace()
    with warnings.catch_warnings(action="error"):
        exec(text, names)
    assert sys.gettrace() is before
    return log


def test_each_pass_starts_from_the_same_variables():
    for header in HEADERS:
        for body in BODIES:
            for place in PLACES:
                if "class" in place and ("late" in body or "for _" in body):
                    continue  # These cannot see the variables of a class.
                text = f"n = 0\n{header}\n{textwrap.indent(body, '    ')}\nlog.append(-n)"
                text = place.format(textwrap.indent(text, "" if place == "{}" else "    "))
                # Python 3.14 keeps more on the stack for a `with`, and cannot jump in deep ones.
                is_too_deep = sys.version_info >= (3, 14) and "other" in place
                log = execute(text)
                assert log == [1, 1, 1, -1] or (is_too_deep and log == [1, -1]), text


def test_a_target_keeps_its_new_value():
    text = (
        "def run(f, g):\n  with Thrice(log) as f, other(7) as g:\n    log.append(f.passes + g)\n"
        "run(0, 0)"
    )
    assert execute(text) == [7, 8, 9]


def test_a_block_without_a_line_of_its_own_is_refused():
    for text in [
        "with Thrice(log): log.append(1)\nwith other():\n    pass",
        "with Thrice(log), other(): log.append(1)",
        "with Thrice(\n    log\n) as f: log.append(1)",
        "with contextlib.ExitStack() as s:\n    s.enter_context(Thrice(log))\n    log.append(1)",
    ]:
        assert execute(f"import contextlib\n{text}") == ["refused", 1], text


def test_an_exception_ends_the_repeating():
    body = "    log.append(f.passes)\n    1 / (1 - f.passes)"
    for header in "suppress(Exception), Thrice(log) as f", "Thrice(log) as f, suppress(Exception)":
        assert execute(f"from contextlib import suppress\nwith {header}:\n{body}") == [0, 1]


def test_a_yield_ends_the_repeating():
    text = "def run():\n  with Thrice(log):\n    yield 1\nlog.extend(run())"
    assert execute(text) == [1]


def test_all_passes_must_leave_in_the_same_way():
    text = (
        "def run():\n  with Thrice(log) as f:\n    log.append(0)\n    if f.passes {}:\n"
        "      return f.passes\ntry:\n  log.append(run())\nexcept RuntimeError:\n  log.append('no')"
    )
    assert execute(text.format(">= 0")) == [0, 0, 0, 2]
    assert execute(text.format("== 1")) == [0, 0, "no"]


def test_an_earlier_trace_function_sees_the_block_and_what_follows():
    lines, before = [], sys.gettrace()

    def tracer(frame, event, argument):
        if frame.f_code.co_filename == "<string>" and event == "line":
            lines.append(frame.f_lineno)
        return tracer

    sys.settrace(tracer)
    try:
        execute("def later():\n  a = 1\nwith Thrice(log):\n  a = 1\n  a = 2\nlater()")
    finally:
        sys.settrace(before)
    assert lines.count(5) == 3 and lines[-2:] == [6, 2]


if __name__ == "__main__":
    for name, test in list(globals().items()):
        if name.startswith("test_"):
            test()
            print(name, "passed")
