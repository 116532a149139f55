"""The layers of a Llama model as PyTorch operators. Each is its formula, on whole tensors."""

import math

import pypto
from pypto import DYNAMIC, STATIC, Tensor

Tokens = Tensor([DYNAMIC, DYNAMIC, STATIC])  # batch, sequence, features
Heads = Tensor([DYNAMIC, STATIC, DYNAMIC, STATIC])  # batch, head, sequence, features
Mask = Tensor([DYNAMIC, 1, DYNAMIC, DYNAMIC])  # batch, 1, query, key
Weight = Tensor()


def weight_gradient(grad, x):
    return grad.flatten(0, 1).T @ x.flatten(0, 1)


@pypto.jit
def rms_norm_backward(x: Tokens, weight: Weight, grad_output: Tokens, eps):
    scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    normed, grad = x * scale, grad_output * weight
    grad_x = (grad - normed * (grad * normed).mean(-1, keepdim=True)) * scale
    return grad_x, (grad_output * normed).sum((0, 1))


@pypto.custom_op("smollm2::rms_norm", backward=rms_norm_backward)
@pypto.jit
def rms_norm(x: Tokens, weight: Weight, eps: float):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


@pypto.jit
def linear_backward(x: Tokens, weight: Weight, grad_output: Tokens):
    return grad_output @ weight, weight_gradient(grad_output, x)


@pypto.custom_op("smollm2::linear", backward=linear_backward)
@pypto.jit
def linear(x: Tokens, weight: Weight):
    return x @ weight.T


@pypto.jit
def mlp_backward(x: Tokens, w_gate: Weight, w_up: Weight, w_down: Weight, grad_output: Tokens):
    gate, up, grad = x @ w_gate.T, x @ w_up.T, grad_output @ w_down
    sigmoid = gate.sigmoid()
    grad_gate, grad_up = grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid
    return (
        grad_gate @ w_gate + grad_up @ w_up,
        weight_gradient(grad_gate, x),
        weight_gradient(grad_up, x),
        weight_gradient(grad_output, gate * sigmoid * up),
    )


@pypto.custom_op("smollm2::mlp", backward=mlp_backward)
@pypto.jit
def mlp(x: Tokens, w_gate: Weight, w_up: Weight, w_down: Weight):
    return ((x @ w_gate.T).silu() * (x @ w_up.T)) @ w_down.T


def rotated(x):
    first, second = x.chunk(2, -1)
    return pypto.cat([-second, first], -1)


@pypto.jit
def rope_backward(cos: Tokens, sin: Tokens, grad_output: Heads):
    return grad_output * cos[:, None] - rotated(grad_output * sin[:, None])


@pypto.custom_op("smollm2::rope", backward=rope_backward)
@pypto.jit
def rope(x: Heads, cos: Tokens, sin: Tokens):
    return x * cos[:, None] + rotated(x) * sin[:, None]


def grouped(x, key):
    """Lays the heads that share a key side by side, so that they read it together."""
    return x.unflatten(1, [key.shape[1], -1])


def weights(query, key, mask):
    scores = (grouped(query, key) @ key[:, :, None].mT).float()
    if mask is None:  # The queries are the last of the keys, and each sees those up to itself.
        queries, keys = query.shape[2], key.shape[2]
        seen = pypto.arange(keys) <= pypto.arange(queries)[:, None] + (keys - queries)
    else:
        seen = mask[:, None]
    # Padding sees no key at all, so -inf would give it NaN.
    return pypto.where(seen, scores / math.sqrt(key.shape[-1]), -1e30).softmax(-1)


@pypto.jit
def attention_backward(
    query: Heads, key: Heads, value: Heads, grad_output: Heads, mask: Mask = None
):
    p, grad = weights(query, key, mask), grouped(grad_output, key)
    grad_p = (grad @ value[:, :, None].mT).float()
    grad_scores = p * (grad_p - (p * grad_p).sum(-1, keepdim=True)) / math.sqrt(key.shape[-1])
    p, grad_scores = p.type_as(query), grad_scores.type_as(query)
    return (
        (grad_scores @ key[:, :, None]).flatten(1, 2),
        (grad_scores.mT @ grouped(query, key)).sum(2),
        (p.mT @ grad).sum(2),
    )


@pypto.custom_op("smollm2::attention", backward=attention_backward)
@pypto.jit
def attention(query: Heads, key: Heads, value: Heads, mask: Mask = None):
    return (weights(query, key, mask).type_as(value) @ value[:, :, None]).flatten(1, 2)
