"""Makes a failing program smaller, for as long as it fails in the same way.

No step makes a program refusable that was not: a value keeps its type, and a line marked
`NEEDED` goes only together with every other line that mentions its name.
"""

import ast
import re
from dataclasses import replace

from python_programs.judge import judge
from python_programs.statements import NEEDED
from python_programs.writer import is_call

_ONE, _TILE = ast.Constant(1), ast.parse("x[0:3, :]", mode="eval").body


def shrink(program, verdict, judge=judge):
    """The smallest program found that gets a verdict of the same kind, and that verdict."""
    tried = {program.text}
    before = None
    while program.text != before:
        before = program.text
        for step in _STEPS:
            position = 0
            while position < len(lines := program.text.splitlines()):
                for candidate in step(lines, position):
                    smaller = replace(program, text=_join(candidate))
                    if smaller.text in tried or len(smaller.text) >= len(program.text):
                        continue
                    tried.add(smaller.text)
                    if (found := judge(smaller))[:2] == verdict[:2]:
                        program, verdict = smaller, found
                        break
                else:
                    position += 1
    return program, verdict


def _depth(line):
    return len(line) - len(line.lstrip())


def _join(lines):
    """The text of these lines, with `pass` in each block that has lost all its statements."""
    text = ""
    for line, following in zip(lines, [*lines[1:], ""]):
        text += f"{line}\n"
        if line.endswith(":") and _depth(following) <= _depth(line):
            text += f"{' ' * _depth(line)}    pass\n"
    return text


def _end(lines, start):
    """The position after the line at `start` and the block that it opens."""
    later = range(start + 1, len(lines))
    return next((k for k in later if _depth(lines[k]) <= _depth(lines[start])), len(lines))


def _end_of_statement(lines, start):
    """The same, but after any `elif` and `else` that belong to it."""
    end, indent = _end(lines, start), " " * _depth(lines[start])
    while end < len(lines) and lines[end].startswith((f"{indent}elif ", f"{indent}else:")):
        end = _end(lines, end)
    return end


def _without_statement(lines, position):
    if not lines[position].endswith(NEEDED):
        yield lines[:position] + lines[_end_of_statement(lines, position) :]
        yield lines[:position] + lines[_end(lines, position) :]


def _without_call(lines, position):
    """Drops a call of the kernel, with the lines that prepare the state for it."""
    if is_call(lines[position]):
        start = position
        while _depth(lines[start - 1]) == _depth(lines[position]) and not is_call(lines[start - 1]):
            start -= 1
        yield lines[:start] + lines[position + 1 :]


def _without_name(lines, position):
    line = lines[position]
    name = re.match(r"\s*(\w+) = ", line) or re.match(r'\s*os\.environ[^"]*"(\w+)', line)
    if name and line.endswith(NEEDED):
        kept, k = [], 0
        if name[1].startswith("arg"):  # The kernel and its calls stay, without this argument.
            lines = [
                text.replace(f", {name[1]})", ")") if "kernel" in text else text for text in lines
            ]
        while k < len(lines):
            if re.search(rf"\b{name[1]}(\b|_)", lines[k]):
                k = _end_of_statement(lines, k)
            else:
                kept.append(lines[k])
                k += 1
        yield kept


def _without_header(lines, position):
    """Puts the body of a loop, or one side of a branch, in the place of the whole statement."""
    if re.match(r"\s*(for|if|with) .*:$", lines[position]):
        side, end = position, _end_of_statement(lines, position)
        while side < end:
            body = [line[4:] for line in lines[side + 1 : _end(lines, side)]]
            yield lines[:position] + body + lines[end:]
            side = _end(lines, side)


def _with_simpler_expression(lines, position):
    line = lines[position]
    for node in ast.walk(ast.parse("\n".join(lines))):
        if isinstance(node, ast.expr) and node.lineno == position + 1:
            for simpler in _simpler(node):
                text = ast.unparse(simpler)
                for spelling in (text, f"({text})"):
                    changed = line[: node.col_offset] + spelling + line[node.end_col_offset :]
                    yield [*lines[:position], changed, *lines[position + 1 :]]


def _simpler(node):
    """Expressions of the same type as `node` that might do in its place."""
    match node:
        case ast.IfExp():
            return [node.body, node.orelse]
        case ast.BoolOp():
            return node.values
        case ast.UnaryOp(op=ast.Not()):
            return [node.operand]
        case ast.Compare():
            return [_ONE, ast.Constant(0)]
        case ast.BinOp(op=ast.Mod(), left=ast.BinOp(op=ast.Add()) as total):
            return [_ONE, total.left, total.right, total]
        case ast.BinOp(right=ast.List() | ast.Dict()):
            return [node.right]
        case ast.BinOp():
            return [node.left]
        case ast.Call(args=[ast.Name("x"), n, log, _, _, *box]):  # This calls a helper.
            return [ast.Call(node.func, [node.args[0], n, log, _ONE, _TILE, *box], [])]
        case ast.Call(func=ast.Name("getattr"), args=[owner, ast.Constant(name)]):
            return [ast.Attribute(owner, name)]
        case ast.Call(func=ast.Name("min" | "max"), args=[_, _]):
            return node.args
        case ast.Call(func=ast.Attribute(attr="view" | "full" | "tensor", value=ast.Name("pypto"))):
            return [_TILE]
    return []


_STEPS = _without_call, _without_statement, _without_name, _without_header, _with_simpler_expression
