"""Reads a Llama checkpoint in the Hugging Face format, into the layout that the kernel wants."""

import json
import math
import sys
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from forward import SLAB
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError, safe_open

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}

# Settings of which only the default is implemented.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "sliding_window": None,
    "quantization_config": None,
}
_ROWS_AT_ONCE = 16 * SLAB  # of a matrix in the file, so that loading needs little memory


class Refusal(Exception):
    """A model or a request that cannot be served. The message is one line that says why."""


def locate(model: str, *, weights: bool = True) -> Path:
    """The folder `model`, or else a copy of the hub's repository of that name."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    try:
        with nullcontext() if weights and sys.stderr.isatty() else disable_progress_bars():
            return _download(model, weights)
    except Exception as error:  # the client raises those of its HTTP library too
        why = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise Refusal(f"model {model!r} is not a folder, nor on the hub: {why}") from error


def _download(model: str, weights: bool) -> Path:
    """Asks for each file by name, as transformers does: not every mirror lists a repository."""
    for name in "config.json", "tokenizer.json", "tokenizer_config.json":
        folder = Path(hf_hub_download(model, name)).parent
    for name in "generation_config.json", "chat_template.jinja":
        with suppress(EntryNotFoundError):
            hf_hub_download(model, name)
    if weights:
        try:
            hf_hub_download(model, "model.safetensors")
        except EntryNotFoundError:
            index = read_json(Path(hf_hub_download(model, "model.safetensors.index.json")))
            for name in sorted(set(index["weight_map"].values())):
                hf_hub_download(model, name)
    return folder


def read_json(path: Path) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if not isinstance(content, dict):
        raise Refusal(f"cannot read {path}: it is not a JSON object")
    return content


@dataclass(frozen=True)
class Config:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    dim: int  # of a head
    vocabulary: int
    context: int
    epsilon: float
    tied: bool  # the head is the embedding
    frequencies: tuple[float, ...]  # of the rotary embedding
    end_tokens: frozenset[int]

    @staticmethod
    def read(folder: Path) -> "Config":
        given = read_json(folder / "config.json")
        if given.get("model_type") != "llama":
            raise Refusal(f"unsupported architecture {given.get('model_type')!r}: only llama runs")
        for key, value in _FIXED.items():
            if given.get(key) not in (None, value):
                raise Refusal(f"unsupported setting {key}={json.dumps(given[key])}")

        def size(key: str, default: int | None = None) -> int:
            value = default if given.get(key) is None else given[key]
            if type(value) is not int or value < 1:
                raise Refusal(f"config.json needs a positive integer {key}, not {value!r}")
            return value

        hidden, heads = size("hidden_size"), size("num_attention_heads")
        kv_heads, dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
        if heads % kv_heads or dim % 2:
            raise Refusal(f"unsupported setting: {heads} heads of size {dim}, {kv_heads} KV heads")
        generation = folder / "generation_config.json"
        ends = (read_json(generation) if generation.exists() else {}).get("eos_token_id")
        ends = given.get("eos_token_id") if ends is None else ends
        try:
            return Config(
                layers=size("num_hidden_layers"),
                hidden=hidden,
                inner=size("intermediate_size"),
                heads=heads,
                kv_heads=kv_heads,
                dim=dim,
                vocabulary=size("vocab_size"),
                context=size("max_position_embeddings", 2048),
                epsilon=float(given.get("rms_norm_eps", 1e-6)),
                tied=bool(given.get("tie_word_embeddings")),
                frequencies=tuple(_frequencies(given, dim).tolist()),
                end_tokens=frozenset(ends if isinstance(ends, list) else [ends]) - {None},
            )
        except (KeyError, TypeError, ValueError) as error:
            raise Refusal(f"config.json has a missing or malformed setting: {error}") from error


def _frequencies(given: dict, dim: int) -> torch.Tensor:
    rope = {**given, **(given.get("rope_scaling") or given.get("rope_parameters") or {})}
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise Refusal(f"unsupported setting partial_rotary_factor={rope['partial_rotary_factor']}")
    plain = 1 / rope.get("rope_theta", 10000.0) ** (torch.arange(0, dim, 2) / dim)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return plain
        case "linear":
            return plain / rope["factor"]
        case "llama3":  # stretches only the waves that turn few times in the original context
            turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            return torch.lerp(
                plain / rope["factor"], plain, ((turns - low) / (high - low)).clip(0, 1)
            )
        case kind:
            raise Refusal(f"unsupported setting rope_type={kind!r}")


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Zeros that take memory only once written. NumPy asks for huge pages, which stream faster."""
    size = math.prod(shape) * dtype.itemsize
    memory = torch.from_numpy(np.zeros(size + 64, np.uint8))
    return memory[-memory.data_ptr() % 64 :][:size].view(dtype).view(shape)


class _Files:
    def __init__(self, folder: Path) -> None:
        self.folder, self.homes = folder, {}
        for path in sorted(folder.glob("model*.safetensors")):
            try:
                with safe_open(path, "pt") as file:
                    self.homes |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise Refusal(f"cannot read {path}: {error}") from error
        if not self.homes:
            raise Refusal(f"{folder} has no weights in the safetensors format")

    def read(self, name: str, shape: tuple[int, ...], part: slice = slice(None)) -> torch.Tensor:
        """Opens the file anew each time, as what has been read stays in memory until it closes."""
        if (key := f"{name}.weight") not in self.homes:
            raise Refusal(f"{self.folder} lacks the tensor {key}")
        with safe_open(self.homes[key], "pt") as file:
            stored = file.get_slice(key)
            if (found := tuple(stored.get_shape())) != shape:
                raise Refusal(f"{key} has the shape {found}, but config.json implies {shape}")
            if stored.get_dtype() not in ("F32", "F16", "BF16", "F64"):
                raise Refusal(f"unsupported dtype {stored.get_dtype()} of {key}")
            return stored[part]


def load_weights(folder: Path, c: Config, dtype: torch.dtype) -> list[torch.Tensor]:
    """The weights among the arguments of `forward`, in order."""
    files = _Files(folder)

    def matrix(prefixes: list[str], inputs: int, outputs: dict[str, int]) -> list[torch.Tensor]:
        """A `Matrix` whose columns are the rows of these tensors, one after another."""
        count = -(-sum(outputs.values()) // SLAB)
        slabs = allocate((len(prefixes), count, inputs, SLAB), dtype)
        scales = torch.ones(len(prefixes), count, 1, SLAB)
        for layer, prefix in enumerate(prefixes):
            column = 0
            for name, size in outputs.items():
                for first in range(0, size, _ROWS_AT_ONCE):
                    part = slice(first, min(first + _ROWS_AT_ONCE, size))
                    block = files.read(prefix + name, (size, inputs), part)
                    _fill(slabs[layer], scales[layer], column + first, block)
                column += size
        return [slabs, scales]

    layers = [f"model.layers.{layer}." for layer in range(c.layers)]
    norms = [x + y for x in layers for y in ("input_layernorm", "post_attention_layernorm")]
    gains = torch.stack([files.read(name, (c.hidden,)).float() for name in [*norms, "model.norm"]])
    embedding = matrix(["model."], c.hidden, {"embed_tokens": c.vocabulary})
    widths = {"q": c.heads * c.dim, "k": c.kv_heads * c.dim, "v": c.kv_heads * c.dim}
    return [
        torch.tensor([c.frequencies]),
        gains,
        *embedding,
        *matrix(layers, c.hidden, {f"self_attn.{x}_proj": size for x, size in widths.items()}),
        *matrix(layers, c.heads * c.dim, {"self_attn.o_proj": c.hidden}),
        *matrix(layers, c.hidden, {"mlp.gate_proj": c.inner}),
        *matrix(layers, c.hidden, {"mlp.up_proj": c.inner}),
        *matrix(layers, c.inner, {"mlp.down_proj": c.hidden}),
        *(embedding if c.tied else matrix([""], c.hidden, {"lm_head": c.vocabulary})),
    ]


def _fill(slabs: torch.Tensor, scales: torch.Tensor, column: int, block: torch.Tensor) -> None:
    """Makes the rows of `block` the columns from `column` on. INT8 gets a scale for each."""
    if slabs.dtype == torch.int8:
        scale = block.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / 127
        scales.view(-1, 1)[column : column + len(block)] = scale
        block = (block / scale).round_()
    while len(block):
        slab, at = divmod(column, SLAB)
        taken = min(SLAB - at, len(block))
        slabs[slab, :, at : at + taken] = block[:taken].T
        column, block = column + taken, block[taken:]
