"""Checks the Llama runner on a real model: tokens against transformers, perplexity by dtype."""

import argparse
import sys
from pathlib import Path

import torch
import transformers
from chat import Chat
from checkpoint import DEFAULT_MODEL, locate
from engine import Engine, Model, requests_for
from forward import TOKENS

TEXT = Path(__file__).with_name("text.txt").read_text("utf-8")
PROMPTS = [
    "Write a Python function that checks whether a number is prime, and explain it.",
    f"{TEXT}\nDescribe each of these paragraphs in turn.",
    "Écris un poème sur la mer, s'il te plaît. 🌊",
    "Why is the sky blue?",
    "Tell me a long story about a lighthouse keeper.",
    "A shop sells pens at $3 each. I buy 17 and pay with $100. Work out my change step by step.",
    "List ten tips for sleeping well.",
    "请介绍一下中国的长城。",
]
PERPLEXITY_BOUNDS = {"bf16": 0.01, "int8": 0.03}


def answers(model: Model, prompts: list[list[int]], count: int) -> list[list[int]]:
    requests = requests_for(model.config, prompts, count)
    list(Engine(model, sum(x.pages_needed for x in requests)).generate(requests))
    return [request.answer for request in requests]


def tokens_agree(folder: Path, model: Model, prompts: list[str], count: int) -> bool:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = []
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = reference.generate(**inputs, max_new_tokens=count, do_sample=False)
        expected.append(tokens[0, inputs["input_ids"].shape[1] :].tolist())
    encoded = list(map(Chat(folder).encode, prompts))
    alone = [answers(model, [prompt], count)[0] for prompt in encoded]
    together = answers(model, encoded, count)
    for prompt, wanted, *ours in zip(encoded, expected, alone, together):
        verdicts = ["equal" if answer == wanted else "DIFFERENT" for answer in ours]
        print(f"{len(prompt):4} + {len(wanted):2} tokens: alone {verdicts[0]}, batch {verdicts[1]}")
    return alone == together == expected


def perplexity(model: Model, tokens: list[int]) -> float:
    (request,) = requests_for(model.config, [tokens[:-1]], 1)
    engine, loss = Engine(model, request.pages_needed), 0.0
    engine.admit(request)
    for targets in torch.tensor(tokens[1:]).split(TOKENS):
        logits, _ = engine.step([(request, len(targets))], all_logits=True)
        loss += torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    return (loss / (len(tokens) - 1)).exp().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--short", action="store_true", help="3 prompts of 16 tokens, not 8 of 64")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    folder = locate(options.model)
    model = Model(folder, "fp32")
    passed = tokens_agree(folder, model, *((PROMPTS[:3], 16) if options.short else (PROMPTS, 64)))
    tokens = Chat(folder).tokenizer.encode(TEXT).ids
    exact = perplexity(model, tokens)
    print(f"fp32: perplexity {exact:.3f} on {len(tokens)} tokens")
    for dtype, bound in PERPLEXITY_BOUNDS.items():
        found = perplexity(Model(folder, dtype), tokens)
        print(f"{dtype}: perplexity {found:.3f}, {found / exact - 1:+.2%} (allowed: {bound:.0%})")
        passed &= abs(found / exact - 1) <= bound
    sys.exit(0 if passed else "FAILED")


if __name__ == "__main__":
    main()
