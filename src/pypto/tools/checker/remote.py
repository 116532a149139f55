"""Finds reads of symmetric buffers that no signal or barrier orders against another rank's write.

After a launch the ranks exchange what they did. Vector clocks then tell what was ordered, so a
read is reported even if it happened to come late enough.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence

import torch

from pypto.distributed.groups import Group
from pypto.distributed.session import Event
from pypto.ir.tile import Position
from pypto.tools.checker import marks
from pypto.tools.checker.findings import Report

Log = Sequence[Event]
Clock = tuple[int, ...]  # how many events of each PE come before an event, or are it


def report_unordered(report: Report, events: Log, groups: Sequence[Group]) -> None:
    for group in groups:
        logs = _exchanged(group, events)
        clocks, me = _clocks(logs), group.pe
        writes = defaultdict(list)
        for pe, log in enumerate(logs):
            for time, event in enumerate(log):
                if event.kind == "write" and event.group == group.name and pe != me:
                    writes[_place(event)].append((pe, time, event))
        for now, read in enumerate(events):
            for pe, time, write in writes[_place(read)] if read.kind == "read" else ():
                is_ordered = time < clocks[me][now][pe] or now < clocks[pe][time][me]
                if not is_ordered and (box := _common(read, write)):
                    text = (
                        f"{group.describe(me)} reads {box} of a buffer of "
                        f"{group.describe(read.holder)}, but no signal or barrier orders that "
                        f"after the write by {group.describe(pe)}"
                    )
                    advice = "signal after the write, and wait for that signal before the read"
                    note = write.position, "it is written here"
                    report._add("unordered-read", "error", read.position, text, advice, [note])
                    break


def _exchanged(group: Group, events: Log) -> list[Log]:
    data = torch.frombuffer(bytearray(json.dumps(events).encode()), dtype=torch.uint8)
    sizes = list(map(int, group.gather(torch.tensor(len(data), device="cpu"))))
    texts = group.gather(torch.nn.functional.pad(data, (0, max(sizes) - len(data)), value=ord(" ")))
    logs = ([Event(*fields) for fields in json.loads(text.numpy().tobytes())] for text in texts)
    return [
        [e._replace(position=e.position and Position(*e.position)) for e in log] for log in logs
    ]


def _place(event: Event) -> tuple[object, ...]:
    return event.group, event.number, event.holder


def _clocks(logs: Sequence[Log]) -> list[list[Clock]]:
    signals = defaultdict(list)
    for pe, log in enumerate(logs):
        for time, event in enumerate(log):
            if event.kind in ("set", "add"):
                key, turn = event.details
                signals[_place(event), key].append((turn, event.kind, pe, time))

    def seen_by(event: Event) -> list[tuple[int, int]]:
        """The signals that made the value that a wait saw."""
        found: list[tuple[int, int]] = []
        if event.kind == "wait":
            for turn, kind, pe, time in sorted(signals[_place(event), event.details[0]]):
                if turn <= event.details[1]:
                    found = [(pe, time)] if kind == "set" else [*found, (pe, time)]
        return found

    clocks: list[list[Clock]] = [[] for _ in logs]
    # Each PE goes on until it meets a wait whose signals have no clocks yet.
    while any(len(own) < len(log) for own, log in zip(clocks, logs)):
        for me, (own, log) in enumerate(zip(clocks, logs)):
            while len(own) < len(log):
                seen = seen_by(log[len(own)])
                if any(time >= len(clocks[pe]) for pe, time in seen):
                    break
                step = tuple((len(own) + 1) * (pe == me) for pe in range(len(logs)))
                before = (clocks[pe][time] for pe, time in seen)
                own.append(tuple(map(max, zip(step, *own[-1:], *before))))
    return clocks


def _common(a: Event, b: Event) -> str | None:
    """The elements that two accesses share, as a subscript."""
    rank = len(a.details) // 2
    starts = [max(a.details[k], b.details[k]) for k in range(rank)]
    stops = [min(x.details[k] + x.details[rank + k] for x in (a, b)) for k in range(rank)]
    sizes = [stop - start for start, stop in zip(starts, stops)]
    return marks.subscript(starts, sizes) if min(sizes) > 0 else None
