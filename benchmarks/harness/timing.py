"""Times contenders by turns, so that a change in the machine's speed or load meets them all."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

Call = Callable[[], object]
Clock = Callable[[], float]
_Name = TypeVar("_Name", bound=Hashable)


def milliseconds(call: Call, count: int = 1, clock: Clock = time.perf_counter) -> float:
    """The mean time of `count` calls in a row."""
    start = clock()
    for _ in itertools.repeat(None, count):
        call()
    return (clock() - start) / count * 1e3


def by_turns(
    calls: Mapping[_Name, Call],
    *,
    rounds: int,
    turn_ms: float = 0,
    samples: int = 1,
    batch_ms: float = 0,
    before: Callable[[_Name], object] = lambda name: None,
    clock: Clock = time.perf_counter,
) -> dict[_Name, list[float]]:
    """Samples of each contender's milliseconds per call.

    Each has a turn in each round, which begins with `before(name)`, and goes on until it has lasted
    `turn_ms` and given `samples`. A sample is one call, or as many as take about `batch_ms`.
    """
    found: dict[_Name, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            before(name)
            count, turn = 1, []
            if batch_ms:
                count = math.ceil(batch_ms / min(milliseconds(call, 1, clock) for _ in range(2)))
            end = clock() + turn_ms / 1e3
            while len(turn) < samples or clock() < end:
                turn.append(milliseconds(call, count, clock))
            found[name] += turn
    return found


def rest(_: object = None) -> None:
    """Waits, for a second at most, until idle threads have stopped spinning. It suits `before`."""
    for _ in range(50):
        start = time.process_time()
        time.sleep(0.02)
        if time.process_time() - start < 0.002:
            return


def first_decile(samples: Sequence[float]) -> float:
    return statistics.quantiles(samples, n=10, method="inclusive")[0]


def best_times(calls: Mapping[_Name, Call], rounds: int = 9) -> dict[_Name, float]:
    """Each one's first decile, over turns that outlast the previous one's spinning threads."""
    found = by_turns(calls, rounds=rounds, turn_ms=60, batch_ms=0.2)
    return {name: first_decile(samples) for name, samples in found.items()}


def medians(found: Mapping[_Name, Sequence[float]]) -> list[float]:
    return [statistics.median(samples) for samples in found.values()]
