"""Turns prompts into tokens through the model's chat template, and answers back into text."""

import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from checkpoint import Refusal, read_json
from engine import Request
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer


class Chat:
    def __init__(self, folder: Path) -> None:
        try:
            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library has no class of its own
            raise Refusal(f"cannot read {folder / 'tokenizer.json'}: {error}") from error
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        path, apart = folder / "tokenizer_config.json", folder / "chat_template.jinja"
        settings = read_json(path) if path.exists() else {}
        self.template = (
            apart.read_text("utf-8-sig") if apart.exists() else settings.get("chat_template")
        )
        if isinstance(self.template, list):
            self.template = {x["name"]: x["template"] for x in self.template}.get("default")
        self.special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and token
        }

    def encode(self, prompt: str) -> list[int]:
        """One user message. A base model, which has no template, gets the bare text."""
        try:
            prompt.encode()
        except UnicodeError:
            raise Refusal(f"the prompt {prompt[:40]!a} is not valid UTF-8") from None
        if self.template is None:
            return self.tokenizer.encode(prompt).ids
        return self.tokenizer.encode(self._render(prompt), add_special_tokens=False).ids

    def _render(self, prompt: str) -> str:
        def raise_exception(message):
            raise TemplateError(message)

        # A template is code that comes with the model, so it runs in a sandbox.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = json.dumps
        try:
            return environment.from_string(self.template).render(
                self.special_tokens,
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                raise_exception=raise_exception,
                strftime_now=datetime.now().strftime,
            )
        except TemplateError as error:
            raise Refusal(f"the model's chat template failed: {error}") from error


class Transcript:
    """Streams the first unfinished answer. Those after it are shown when their turn comes."""

    def __init__(self, chat: Chat, prompts: Sequence[str], requests: Sequence[Request]) -> None:
        self.decode, self.prompts, self.requests = chat.tokenizer.decode, prompts, requests
        self.turn, self.shown = 0, ""

    def news(self) -> str:
        out = ""
        for prompt, request in zip(self.prompts[self.turn :], self.requests[self.turn :]):
            heading = f"> {prompt}\n" if len(self.prompts) > 1 else ""
            text = heading + self.decode(request.answer)
            # A token may end inside a character.
            text = f"{text}\n\n" if request.finished else text.rstrip("\N{REPLACEMENT CHARACTER}")
            out, self.shown = out + text[len(self.shown) :], text
            if not request.finished:
                break
            self.turn, self.shown = self.turn + 1, ""
        return out
