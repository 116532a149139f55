"""Gives transformers' SmolLM2 the norms, MLP and attention of `operators.py`, and compares the two.

It fetches 270 MB of weights from the Hugging Face hub.
"""

import copy
import types

import operators
import torch
import transformers
from transformers.models.llama import modeling_llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The sky is blue because", "A kernel engineer walks into a bar, and the barman says"]


def norm_forward(self, x):
    return operators.rms_norm(x, self.weight, self.variance_epsilon)


def mlp_forward(self, x):
    return operators.mlp(x, self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight)


def attention_forward(self, hidden_states, position_embeddings, attention_mask, cache, **kwargs):
    batch, length, _ = hidden_states.shape
    query, key, value = (
        operators.linear(hidden_states, x.weight)
        .view(batch, length, -1, self.head_dim)
        .transpose(1, 2)
        for x in (self.q_proj, self.k_proj, self.v_proj)
    )
    query, key = (operators.rope(x, *position_embeddings) for x in (query, key))
    if cache is not None:
        key, value = cache.update(key, value, self.layer_idx)
    mixed = operators.attention(query, key, value, attention_mask)
    return operators.linear(mixed.transpose(1, 2).flatten(2), self.o_proj.weight), None


FORWARDS = {
    modeling_llama.LlamaRMSNorm: norm_forward,
    modeling_llama.LlamaMLP: mlp_forward,
    modeling_llama.LlamaAttention: attention_forward,
}


def patched(model):
    """A copy of the model whose layers call the kernels."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if forward := FORWARDS.get(type(module)):
            module.forward = types.MethodType(forward, module)
    return model


def generate(model, batch, count):
    return model.generate(**batch, max_new_tokens=count, min_new_tokens=count, do_sample=False)


def fine_tune(model, batch, steps):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-5), []
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for _ in range(steps):
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    stock = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ours = patched(stock)
    for prompts in PROMPTS[:1], PROMPTS:
        batch = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
        tokens = generate(ours, batch, 32)
        assert torch.equal(tokens, generate(stock, batch, 32))
    print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n")

    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True, padding_side="right")
    losses = {"stock": fine_tune(stock, batch, 4), "ours": fine_tune(ours, batch, 4)}
    for name, values in losses.items():
        print(f"{name:>5} losses:", *(f"{loss:.4f}" for loss in values))
    torch.testing.assert_close(losses["ours"], losses["stock"], rtol=1e-3, atol=0)
    print("The tokens and the losses agree.")


if __name__ == "__main__":
    main()
