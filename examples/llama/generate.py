"""Answers prompts with a Llama model, every layer of which is PyPTO."""

import argparse
import json
import sys
import time
from collections.abc import Callable

try:
    from chat import Chat, Transcript
    from checkpoint import DEFAULT_MODEL, DTYPES, Config, Refusal, locate
    from engine import Engine, Model, pages_for, requests_for
except ModuleNotFoundError as error:
    sys.exit(f"error: {error.name} is missing: run `make chat`, or `pip install '.[llm]'`")

MAX_PLANNED_SEQUENCES = 64  # more would hardly be faster, and can wait for pages instead


def at_least(least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (value := type(least)(text)) >= least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return value

    return number


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prompt", action="append", required=True, metavar="TEXT", help="repeat it for a batch")
    add("--model", default=DEFAULT_MODEL, metavar="ID", help="a hub id or a folder (%(default)s)")
    add("--dtype", choices=DTYPES, default="bf16", help="of the weights (%(default)s)")
    add("--max-new-tokens", type=at_least(1), default=256, metavar="N", help="(%(default)s)")
    add("--temperature", type=at_least(0.0), default=0.0, metavar="T", help="(0, which is greedy)")
    add("--cache-tokens", type=at_least(1), metavar="N", help="(what the prompts can need)")
    add("--json", action="store_true", help="print only the new tokens and the speed, as JSON")
    return parser.parse_args(arguments)


def run(options: argparse.Namespace) -> None:
    # The request is checked before the weights are fetched.
    folder = locate(options.model, weights=False)
    config, chat = Config.read(folder), Chat(folder)
    requests = requests_for(config, list(map(chat.encode, options.prompt)), options.max_new_tokens)
    needs = sorted(request.pages_needed for request in requests)
    pages = sum(needs[-MAX_PLANNED_SEQUENCES:])
    if options.cache_tokens:
        pages = min(pages_for(options.cache_tokens), sum(needs))
    engine = Engine(Model(locate(options.model), options.dtype), pages)
    transcript = Transcript(chat, options.prompt, requests)

    start, first_token, decoded, seconds = time.perf_counter(), None, 0, 0.0
    for step in engine.generate(requests, options.temperature):
        if step.grown and first_token is None:
            first_token = time.perf_counter() - start
        if step.only_decoded:
            decoded, seconds = decoded + len(step.grown), seconds + step.seconds
        if not options.json:
            print(transcript.news(), end="", flush=True)

    answers, rate = [request.answer for request in requests], decoded / seconds if decoded else 0.0
    if options.json:
        print(json.dumps({"tokens": answers, "decode_tokens_per_s": rate}))
    else:
        count = sum(map(len, answers))
        print(
            f"[{count} tokens, the first after {first_token:.2f} s; {rate:.1f} tokens per second]"
        )


def main(arguments: list[str] | None = None) -> None:
    try:
        run(parse(arguments))
    except Refusal as refusal:
        sys.exit(f"error: {' '.join(str(refusal).split())}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # a model can write what the terminal cannot show
    main()
