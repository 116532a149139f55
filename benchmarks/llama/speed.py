"""Times the Llama runner, llama.cpp and transformers side by side, in tokens per second."""

import argparse
import functools
import statistics
import sys
from pathlib import Path

from chat import Chat
from checkpoint import DEFAULT_MODEL, locate

from benchmarks.harness import machine, timing
from benchmarks.harness.table import Table
from benchmarks.llama import contestants

PREFILL = 512
USUAL = ["openpto:bf16", "llama.cpp:bf16", "llama.cpp:bf16:unified", "transformers:bf16"]
USUAL += ["openpto:int8", "llama.cpp:q8_0"]


def prefill(contestant, text: list[int]):
    """A function that does the work once, and returns the count and the last of its tokens."""
    session = contestant.session(1, PREFILL)

    def run():
        session.rewind(0)
        return PREFILL, session.feed([text[:PREFILL]])

    return run


def decode(contestant, text: list[int], batch: int, context: int, steps: int):
    """Every contestant is fed the same tokens, whatever it predicts."""
    session = contestant.session(batch, context + steps)
    rows = [(text * 32)[first:][: context + steps] for first in range(0, 50 * batch, 50)]
    session.feed([row[:context] for row in rows])

    def run():
        session.rewind(context)
        chosen = [session.feed([[row[context + step]] for row in rows]) for step in range(steps)]
        return batch * steps, [token for tokens in chosen for token in tokens]

    return run


def race(runs: dict, rounds: int) -> dict[str, list[float]]:
    """Each contestant's tokens per second in each round."""
    counts, chosen = {}, {}

    def note(name):
        counts[name], chosen[name] = runs[name]()

    calls = {name: functools.partial(note, name) for name in runs}
    found = timing.by_turns(calls, rounds=rounds, before=timing.rest)
    first, *_ = chosen.values()
    for name, tokens in chosen.items():  # rounding changes a few close calls, a fault nearly all
        if len(first) > 8 and statistics.mean(a == b for a, b in zip(first, tokens)) < 0.7:
            sys.exit(f"{name} does not predict the tokens that the first contestant does")
    return {name: [counts[name] / ms * 1e3 for ms in times] for name, times in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=USUAL, metavar="ENGINE:DTYPE", help=" ".join(USUAL))
    add("--model", default=DEFAULT_MODEL)
    add("--threads", type=int, default=2)
    add("--context", type=int, default=128, help="tokens in each sequence before decoding")
    add("--steps", type=int, default=32, help="of decoding")
    add("--rounds", type=int, default=5)
    add("--gguf", type=Path, help="a folder that keeps this model's files for llama.cpp")
    options = parser.parse_args()
    machine.prepare(options.threads)
    folder = locate(options.model)
    text = Chat(folder).tokenizer.encode(Path(__file__).with_name("text.txt").read_text()).ids
    entered = {name: contestants.load(name, folder, options.gguf) for name in options.names}
    events = {
        f"Prefill, {PREFILL}": lambda x: prefill(x, text),
        "Decode, batch 1": lambda x: decode(x, text, 1, options.context, options.steps),
        "Decode, batch 8": lambda x: decode(x, text, 8, options.context, options.steps),
    }
    columns = {"best tokens/s": ".1f", "median": ".1f", f"{options.names[0]} over it": ".2f"}
    table = Table({"event": 15, "contestant": 22} | columns)
    for title, prepare in events.items():
        rates = race({name: prepare(x) for name, x in entered.items()}, options.rounds)
        for name, found in rates.items():
            ratio = max(rates[options.names[0]]) / max(found)
            table.row(title, name, max(found), statistics.median(found), ratio)


if __name__ == "__main__":
    main()
