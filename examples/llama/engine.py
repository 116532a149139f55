"""Batches sequences into steps of the kernel, and hands out the pages of the KV cache."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from checkpoint import DTYPES, Config, Refusal, allocate, load_weights
from forward import PAGE, QUERIES, TOKENS, forward


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(eq=False)
class Request:
    prompt: list[int]
    limit: int  # on the length of the answer
    answer: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of the tokens have their keys and values in the cache
    finished: bool = False

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.answer

    @property
    def longest(self) -> int:
        """The most tokens that it can cache. The last is never fed back."""
        return len(self.prompt) + self.limit - 1

    @property
    def pages_needed(self) -> int:
        return pages_for(self.longest)


class Step(NamedTuple):
    grown: list[Request]  # by one token each
    only_decoded: bool  # it read no prompt
    seconds: float


class Model:
    def __init__(self, folder: Path, dtype: str) -> None:
        self.config = Config.read(folder)
        self.weights = load_weights(folder, self.config, DTYPES[dtype])
        self.activations = torch.float32 if dtype == "fp32" else torch.bfloat16


class Engine:
    """A model with a KV cache of `pages` pages."""

    def __init__(self, model: Model, pages: int) -> None:
        self.model, c = model, model.config
        shape = c.layers, c.kv_heads, pages * PAGE, c.dim
        try:
            self.keys, self.values = (allocate(shape, model.activations) for _ in range(2))
        except (MemoryError, ValueError) as error:
            raise Refusal(f"no memory for a cache of {pages * PAGE} tokens") from error
        self.free = list(range(pages))

    def step(
        self, batch: Sequence[tuple[Request, int]], *, all_logits: bool = False
    ) -> tuple[torch.Tensor, list[int]]:
        """Caches so many more tokens of each request, at most `TOKENS` in all.

        Returns the logits after the last of each, or after every one, and their argmax.
        """
        tokens, positions, slots, runs, last = [], [], [], [], []
        for number, (request, count) in enumerate(batch):
            new = range(request.cached, request.cached + count)
            for first in range(0, count, QUERIES):
                runs.append([len(tokens) + first, min(QUERIES, count - first), number])
            tokens += request.tokens[new.start : new.stop]
            positions += new
            slots += [request.pages[at // PAGE] * PAGE + at % PAGE for at in new]
            last.append(len(tokens) - 1)
            request.cached += count
        assert len(tokens) <= TOKENS
        wanted = range(len(tokens)) if all_logits else last
        table = zip(*itertools.zip_longest(*(request.pages for request, _ in batch), fillvalue=-1))
        config = self.model.config
        logits = torch.empty(len(wanted), config.vocabulary)
        best = torch.empty(len(wanted), 1, dtype=torch.int32)
        forward(
            *(_integers(x).view(-1, 1) for x in (tokens, positions, slots)),
            _integers(runs),
            _integers(list(table)),
            _integers(wanted).view(-1, 1),
            self.keys,
            self.values,
            logits,
            best,
            *self.model.weights,
            config.epsilon,
        )
        return logits, best.view(-1).tolist()

    def admit(self, request: Request) -> bool:
        """Reserves all the pages that a request can need, so that none is stuck half way."""
        needed = request.pages_needed
        if needed > len(self.free):
            return False
        request.pages, self.free = self.free[:needed], self.free[needed:]
        return True

    def release(self, request: Request) -> None:
        self.free[:0], request.pages = request.pages, []

    def generate(self, requests: Sequence[Request], temperature: float = 0.0) -> Iterator[Step]:
        """Answers the requests together. One that finds no free pages waits for others to end."""
        for number, request in enumerate(requests, 1):
            if request.pages_needed > len(self.free):
                raise Refusal(
                    f"prompt {number} needs {request.longest} tokens of cache with its answer, "
                    f"but the cache holds {len(self.free) * PAGE}"
                )
        waiting, running = deque(requests), []
        try:
            while waiting or running:
                while waiting and self.admit(waiting[0]):
                    running.append(waiting.popleft())
                yield self._advance(running, temperature)
                running = [request for request in running if not request.finished]
        finally:
            for request in running:
                self.release(request)

    def _advance(self, running: list[Request], temperature: float) -> Step:
        start, batch, room = time.perf_counter(), [], TOKENS
        for request in running:
            if count := min(len(request.tokens) - request.cached, room):
                batch.append((request, count))
                room -= count
        only_decoded = all(request.answer for request, _ in batch)
        logits, chosen = self.step(batch)
        if temperature:
            odds = ((logits - logits.amax(-1, keepdim=True)).double() / temperature).exp()
            chosen = torch.multinomial(odds, 1).view(-1).tolist()
        grown = []
        for (request, _), token in zip(batch, chosen):
            if request.cached == len(request.tokens):  # else its prompt goes on in the next step
                request.answer.append(token)
                grown.append(request)
                if token in self.model.config.end_tokens or len(request.answer) == request.limit:
                    request.finished = True
                    self.release(request)
        return Step(grown, only_decoded, time.perf_counter() - start)


def _integers(values: Sequence) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


def requests_for(config: Config, prompts: Sequence[list[int]], new_tokens: int) -> list[Request]:
    """An answer also ends where the model's context does."""
    for number, prompt in enumerate(prompts, 1):
        if not prompt:
            raise Refusal(f"prompt {number} has no tokens")
        if len(prompt) >= config.context:
            raise Refusal(
                f"prompt {number} has {len(prompt)} tokens, "
                f"which leaves no room in the model's context of {config.context}"
            )
        if max(prompt) >= config.vocabulary:
            raise Refusal(f"prompt {number} has the token {max(prompt)}, which the model lacks")
    return [Request(list(x), min(new_tokens, config.context - len(x))) for x in prompts]
