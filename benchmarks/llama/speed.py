"""Times the Llama runner, llama.cpp and transformers side by side, in tokens per second."""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples" / "llama"))

import contestants
from chat import Chat
from checkpoint import DEFAULT_MODEL, locate

PREFILL = 512
USUAL = ["openpto:bf16", "llama.cpp:bf16", "llama.cpp:bf16:unified", "transformers:bf16"]
USUAL += ["openpto:int8", "llama.cpp:q8_0"]
PAUSE = 0.05  # seconds, for the threads of the contestant before to stop spinning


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
    """Takes turns, so that a change in the machine's load meets everyone."""
    rates, chosen = {name: [] for name in runs}, {}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(PAUSE)
            start = time.perf_counter()
            count, chosen[name] = run()
            rates[name].append(count / (time.perf_counter() - start))
    first, *_ = chosen.values()
    for name, tokens in chosen.items():  # rounding changes a few close calls, a fault nearly all
        if len(first) > 8 and statistics.mean(a == b for a, b in zip(first, tokens)) < 0.7:
            sys.exit(f"{name} does not predict the tokens that the first contestant does")
    return rates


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
    torch.set_num_threads(options.threads)
    folder = locate(options.model)
    text = Chat(folder).tokenizer.encode(Path(__file__).with_name("text.txt").read_text()).ids
    entered = {name: contestants.load(name, folder, options.gguf) for name in options.names}
    events = {
        f"Prefill, {PREFILL}": lambda x: prefill(x, text),
        "Decode, batch 1": lambda x: decode(x, text, 1, options.context, options.steps),
        "Decode, batch 8": lambda x: decode(x, text, 8, options.context, options.steps),
    }
    print(f"{options.threads} threads; best (median) of {options.rounds} rounds")
    for title, prepare in events.items():
        rates = race({name: prepare(x) for name, x in entered.items()}, options.rounds)
        print(f"\n{title:24} {'tokens/s':>8} {'':9} {options.names[0]} is")
        for name, found in rates.items():
            ratio = max(rates[options.names[0]]) / max(found)
            median = f"({statistics.median(found):.1f})"
            print(f"  {name:22} {max(found):8.1f} {median:9} {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
