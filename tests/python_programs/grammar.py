"""The phrases of a program, by feature. The method `hole_name` of the writer fills each `$name`.

A phrase that is listed several times is drawn more often.
Integers are never negative, since a run-time `//` or `%` truncates where Python's rounds down.
Sums are taken modulo a prime, so that they stay small. Tiles have three rows of two columns.
The left operand of an operator has the type of the result, which the shrinker relies on.
"""

from typing import NamedTuple

INTEGERS = {
    "arithmetic": [
        "($int + $int) % 97",
        "($int * $digit + $digit) % 97",
        "($int // 2)",
        "n[$int % 6]",
    ],
    "min and max": ["min($int, $int)", "max($int, $int)"],
    "and, or, not": ["($int and $int)", "($int or $int)", "($test and $int or $int)", "(not $int)"],
    "conditional expression": ["($int if $test else $int)"],
    "booleans": ["($test)", "True", "False"],
}
TESTS = {
    "arithmetic": ["$data > $digit % 4", "$int % 2 == 1", "$data < $int", "($int + $data) % 2"],
    "and, or, not": ["($test and $test)", "($test or $test)", "(not $test)", "0 < $data < $int"],
    "logical operators": ["($data > 1) & ($int < 5)", "($data == 0) | ($int > 3)"],
}
NEW_TILES = {
    "arithmetic": ["x[1:4, :]", "x[4:7, :]", "pypto.full([3, 2], $digit, pypto.DT_INT32)"],
    "valid shape": [
        "x[6:9, :]",
        "pypto.view(x, [3, 2], [$atom % 8, 0])",
        "pypto.view(x, [3, 2], [2, 0], valid_shape=[$atom % 4, 2])",
    ],
    "unwritten tensor": ["pypto.tensor([3, 2], pypto.DT_INT32)"],
}
TILES = {
    "arithmetic": ["$held + $held", "$held + $new", "$held + $digit", "$held * 2", "$new"],
    "scalar operand": ["$held + ($int + 0)", "pypto.full([3, 2], $int + 0, pypto.DT_INT32)"],
    "tensor alias": ["$held", "$held"],
    "conditional expression": ["($tile if $test else $tile)"],
}
STATEMENTS = {
    "read": ["see(log, $int)", "see_tile(log, $tile)"],
    "assignment": ["$assign_int", "$assign_int", "$assign_tile", "$assign_tile"],
    "augmented assignment": [
        "$int_target += $digit",
        "$int_target += $data",
        "$tile_target += $new",
    ],
    "unpacking": [
        "$swap_ints",
        "$int_target, $tile_target = $int, $tile",
        "$int_target, *_ = $int, 0, 0",
        "$int_target = $int_target = $int",
    ],
    "tensor alias": ["$swap_tiles"],
    "move": ["$held[:] = $tile", "$held[:] = $held", "$held.move($tile)"],
    "assemble": ["$held[$atom % 3:, :] = x[7:8, :]", "$held.assemble(x[0:2, :], [1, 0])"],
    "assignment expression": ["$test and ($name := $int)", "see(log, ($name := $int) + $name)"],
    "temporary": [
        "tmp = $tile; del tmp",
        "tmp = $int; see(log, tmp)",
        "tmp = $tile; see_tile(log, tmp)",
    ],
    "Python loop": [
        "for at, tile in enumerate([$tile, $tile]): see_tile(log, tile + at)",
        "for at, number in zip(range(2), ($int, $int)): $int_target = (number + at) % 97",
        "see(log, sum([number + 1 for number in ($int, $int)]))",
    ],
    "untaken Python branch": ["if False: $int_target = None", "if False: $tile_target = None"],
}
# Some programs do little but pass tiles from place to place and write them, which tries whether
# each name is the very tensor that it would be in Python.
TANGLED_STATEMENTS = {
    "read": ["see_tile(log, $held)"],
    "assignment": ["$tile_target = $held + $held"] * 2,
    "tensor alias": ["$swap_tiles", "$swap_tiles", "$tile_target = $held", "$tile_target = $held"],
    "conditional expression": ["$tile_target = $held if $test else $held"],
    "move": ["$held[:] = $held + $digit"],
    "assemble": ["$held[1:, :] = $held[0:1, :] + $digit"],
}
COUNTS = ["0", "1", "2", "3", "$data", "$data", "$data", "$data > 1", "$int % 4"]

# `{i}` is an index, `{k}` is another integer, and `{t}` is a tile.
LOOPS = {
    "loop": ["for {i} in pypto.loop($count):"] * 4,
    "loop with a step": [
        "for {i} in pypto.loop(1, $data + 2, 2):",
        "for {i} in pypto.loop($data, 0, -1):",
    ],
    "unroll_list": ["for {i} in pypto.loop($count, unroll_list=[2, 1]):"],
    "loop_unroll": ["for {i}, {k} in pypto.loop_unroll($count, unroll_list=[2]):"],
    "loop over a place": ["for $int_target in pypto.loop($count):"],
    "Python loop": ["for {k} in range(2):", "for {k}, {t} in enumerate([$held, $held]):"],
    "with": ["with contextlib.nullcontext($int) as {k}:"],
}

# The recording form carries values only in tensors, and Python cannot see its scalars' values.
RECORDING_FEATURES = {
    *("arithmetic", "logical operators", "valid shape", "unwritten tensor", "read", "move"),
    *("assemble", "loop", "loop with a step", "loop_unroll", "branch", "loop begin and end"),
}

# Everything from here on may be refused: a kernel gives Python's result, or an error.
REFUSABLE_LOOPS = {
    "enumerate of a loop": [
        "for {k}, {i} in enumerate(pypto.loop($count)):",
        "for {k}, ({i}, _) in enumerate(pypto.loop_unroll($count, unroll_list=[2]), 1):",
    ],
    "zip of a loop": [
        "for {i}, {k} in zip(pypto.loop($count), [5, 6, 7]):",
        "for {k}, {i} in zip(itertools.count(), pypto.loop($count)):",
        "for {i}, {k} in zip(pypto.loop($count), pypto.loop($count)):",
    ],
    "itertools of a loop": [
        "for {i} in itertools.islice(pypto.loop($count), 2):",
        "for {i} in itertools.chain(pypto.loop($count), pypto.loop($count)):",
        "for {i}, {k} in itertools.product(pypto.loop($count), range(2)):",
        "for {i} in itertools.accumulate(pypto.loop($count)):",
    ],
    "built-in function of a loop": [
        "for {i} in list(pypto.loop($count)):",
        "for {i} in map(lambda i: i + 1, pypto.loop($count)):",
    ],
    "generator expression of a loop": [
        "for {i} in (i + 1 for i in pypto.loop($count)):",
        "for {t} in (x[i:i + 3, :] for i in pypto.loop($data) if n[i] > 1):",
    ],
    "range of a scalar": ["for {i} in range($data):"],
}
# `@` is a fresh name.
REFUSABLE_STATEMENTS = {
    "second for": [
        "@ = pypto.loop($count)\nfor i in @: see(log, i)\nfor i in @: $assign_int",
        "@ = pypto.loop($count)\nfor i in @:\n    for j in @: see(log, i + j)",
    ],
    "comprehension of a loop": [
        "see(log, sum(n[i] for i in pypto.loop($data)))",
        "see(log, len([i for i in pypto.loop($count)]))",
    ],
    "early exit": [
        "for i in pypto.loop(4):\n    if n[i] > 2: break\n    $assign_int",
        "for i in range(3):\n    if n[i] > 2: continue\n    $assign_int",
        "def @():\n    if $test: return 1\n    return 2\nsee(log, @())",
    ],
    "while on a scalar": ["@ = 0\nwhile @ < $data: @ += 2\nsee(log, @)"],
    "tensor as a condition": ["if pypto.full([1, 1], 0, pypto.DT_INT32): $assign_int"],
    "list indexed by a scalar": ["@ = [1, 2]; @[$data % 2] += 5; see(log, @[0])"],
}


class Other(NamedTuple):
    """A value that is neither an integer nor a tensor. `@` is the place that holds it.

    Its `changes` do not read it, so they are harmless until something else does. Its `updates`
    do read it. Those that start with `=` assign to the place. Its `reads` give integers.
    """

    first: str
    changes: list[str]
    updates: list[str]
    reads: list[str]


OTHERS = {
    "float": Other("0.5", ["= 2.5"], ["= @ + 1.0"], ["int(@ * 2)"]),
    "string": Other('"a"', ['= "bcd"'], ['= @ + "b"'], ["len(@)", 'int(@ == "a")']),
    "None": Other("None", ["= $new", "= $int"], [], ["int(@ is None)"]),
    "tensor or None": Other("x[0:3, :]", ["= None"], [], ["int(@ is None)"]),
    "shape": Other("x[0:3, :]", ["= x[0:2, :]"], [], ["len(@.shape) + @.shape[0]"]),
    "tuple": Other("(1, 2)", ["= ($int, 3)"], ["= (@[1], @[0] + 1)"], ["@[0]", "sum(@)"]),
    "function": Other("(lambda: 1)", ["= lambda: 2"], [], ["@()"]),
    "chosen object": Other("Plain(1, 2)", ["= Plain($int, 3)"], ["= Plain(@.b, 5)"], ["@.a"]),
    "list length": Other(
        "[1, 2]",
        ["@.append($int)", "@.extend([3, 4])", "@.insert(0, 5)"],
        ["@.append(@.pop(0))", "@.reverse()", "@[1:] = [7]", "del @[1:]", "@.append(3); @.pop(0)"],
        ["len(@)", "sum(@)", "@[0]", "@[-1]"],
    ),
    "heap": Other(
        "[2, 5]", [], ["heapq.heappush(@, 1)", "heapq.heapreplace(@, 7)"], ["@[0]", "len(@)"]
    ),
    "deque length": Other(
        "collections.deque([1, 2], 3)",
        ["@.append($int)", "@.appendleft(4)"],
        ["@.rotate()", "@.append(@.popleft())"],
        ["len(@)", "@[0]"],
    ),
    "dict keys": Other(
        '{"a": 1}',
        ['@["b"] = $int', "@.update(b=2)", "@.clear()"],
        ['@.setdefault("b", 3)', '@.pop("a", None)', "@[len(@)] = 1"],
        ["len(@)", '@.get("b", 0)', 'int("a" in @)', "sum(@.values())"],
    ),
    "attribute names": Other(
        "Plain(1, 2)", ["@.c = 1.5"], ['vars(@).pop("a", 0)'], ["len(vars(@))", 'hasattr(@, "c")']
    ),
    "set": Other(
        "{1}", ["@.add(2)", "@.discard(1)"], ["@.add(len(@) + 1)"], ["len(@)", "(1 in @)"]
    ),
    "NumPy array": Other(
        "np.zeros(3, int)",
        ["@[1] = 4", "@.fill(2)"],
        ["@[1] += 1", "np.add(@, 1, out=@)", "@[1:][0] = 5"],
        ["int(@[1])", "int(@.sum())"],
    ),
    "bytearray": Other("bytearray(2)", ["@.append(1)"], ["@[0] ^= 1"], ["@[0]", "len(@)"]),
    "iterator": Other("itertools.count()", [], ["next(@)"], ["next(@)"]),
}
