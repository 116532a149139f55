"""Runs transformers' SmolLM2, unchanged, on the npu device: generation, attention and fine-tuning.

It fetches 270 MB of weights from the Hugging Face hub.
"""

import copy

import torch
import transformers

import torch_npu  # noqa: F401

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The sky is blue because", "A kernel engineer walks into a bar, and the barman says"]


def on_npu(model, attention, dtype=torch.float32):
    model = copy.deepcopy(model).npu()
    for parameter in model.parameters():  # The rotary frequencies stay in FP32, as when loading.
        parameter.data = parameter.data.to(dtype)
    model.config.dtype = dtype
    model.set_attn_implementation(attention)
    return model


def given(batch, model):
    return {name: x.to(model.device) for name, x in batch.items()}


def generate(model, batch, count):
    lengths = {"max_new_tokens": count, "min_new_tokens": count}
    return model.generate(**given(batch, model), **lengths, do_sample=False).cpu()


def check_tokens(model, batch, count):
    """In FP32, the npu writes what the CPU writes."""
    tokens = generate(model, batch, count)
    for attention in "eager", "sdpa":
        assert torch.equal(generate(on_npu(model, attention), batch, count), tokens), attention
    return tokens


@torch.no_grad()
def check_flash_attention(model, batch):
    """`flash_attention_2`, which calls `npu_fusion_attention`, is as exact in BF16 as `sdpa`."""

    def logits(model):
        return model(**given(batch, model)).logits.cpu()[batch["attention_mask"].bool()].float()

    exact, errors = logits(model), {}
    for attention in "sdpa", "flash_attention_2":
        difference = logits(on_npu(model, attention, torch.bfloat16)) - exact
        errors[attention] = (difference.norm() / exact.norm()).item()
    assert errors["flash_attention_2"] < 1.25 * errors["sdpa"] < 0.1, errors
    return errors


def fine_tune(model, batch, attention, steps, checkpoints):
    """The losses, and the gradients of the first step."""
    model = on_npu(model, attention).train()
    is_flash = attention == "flash_attention_2"
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.0 if is_flash else 0.1  # The fused operator has none.
    if checkpoints:
        model.activation_checkpointing_enable()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5), []
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    torch.manual_seed(0)
    for step in range(steps):
        with torch.autocast("npu", torch.bfloat16, enabled=is_flash):
            loss = model(**given(batch, model), labels=labels.npu(), use_cache=False).loss
        loss.backward()
        if step == 0:
            gradients = [x.grad for x in model.parameters()]
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, gradients


def check_fine_tuning(model, batch, attention, steps):
    """The loss falls, and recomputed activations meet the same dropout."""
    _, expected = fine_tune(model, batch, attention, 1, checkpoints=False)
    losses, gradients = fine_tune(model, batch, attention, steps, checkpoints=True)
    torch.testing.assert_close(gradients, expected)
    assert losses[-1] < losses[0], losses
    return losses


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True, padding_side="left")
    tokens = check_tokens(model, batch, 32)
    print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n")

    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 32), value=1)
    errors = check_flash_attention(model, {"input_ids": tokens, "attention_mask": mask})
    print("Errors of the logits in BF16:", ", ".join(f"{k} {x:.4f}" for k, x in errors.items()))

    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True, padding_side="right")
    for attention in "sdpa", "flash_attention_2":
        losses = check_fine_tuning(model, batch, attention, 3)
        print(f"Losses with {attention}:", *(f"{loss:.4f}" for loss in losses))


if __name__ == "__main__":
    main()
