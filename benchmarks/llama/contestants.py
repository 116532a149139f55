"""Three engines behind one interface.

`session(batch, length)` makes a cache. `feed` adds as many tokens to each of its sequences and
returns the likeliest next ones; `rewind` forgets all but the first `length`.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from checkpoint import DTYPES, Config
from engine import Engine, Model, Request, pages_for
from forward import TOKENS
from safetensors.torch import load_file


def load(name: str, folder: Path, gguf_folder: Path | None):
    """`name` is `engine:dtype`. For llama.cpp, `:noflash` and `:unified` may follow."""
    engine, dtype, *flags = name.split(":")
    if engine == "llama.cpp":
        return LlamaCpp(folder, dtype, flags, gguf_folder)
    return {"openpto": OpenPTO, "transformers": Transformers}[engine](folder, dtype)


class OpenPTO:
    def __init__(self, folder: Path, dtype: str) -> None:
        self.model = Model(folder, dtype)

    def session(self, batch: int, length: int):
        self.engine = Engine(self.model, batch * pages_for(length))
        self.requests = [Request([], length + 1) for _ in range(batch)]
        assert all(map(self.engine.admit, self.requests))
        return self

    def rewind(self, length: int) -> None:
        for request in self.requests:
            request.prompt, request.cached = request.prompt[:length], length

    def feed(self, rows: list[list[int]]) -> list[int]:
        for request, row in zip(self.requests, rows):
            request.prompt += row
        count = len(rows[0])
        for first in range(0, count, share := TOKENS // len(rows)):
            _, best = self.engine.step([(x, min(share, count - first)) for x in self.requests])
        return best


class Transformers:
    def __init__(self, folder: Path, dtype: str) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[dtype])

    def session(self, batch: int, length: int):
        self.cache = None
        return self

    def rewind(self, length: int) -> None:
        if not length:
            self.cache = None
        elif excess := self.cache.get_seq_length() - length:
            self.cache.crop(-excess)

    @torch.inference_mode()
    def feed(self, rows: list[list[int]]) -> list[int]:
        out = self.model(torch.tensor(rows), cache=self.cache, logits_to_keep=1)
        self.cache = out.cache
        return out.logits[:, -1].argmax(-1).tolist()


class LlamaCpp:
    """Through its C interface, so that no Python of the bindings is timed."""

    def __init__(self, folder: Path, dtype: str, flags: list[str], kept: Path | None) -> None:
        import llama_cpp

        self.c, self.flags, self.vocabulary = llama_cpp, flags, Config.read(folder).vocabulary
        self.silence = llama_cpp.llama_log_callback(lambda *_: None)
        llama_cpp.llama_log_set(self.silence, None)
        llama_cpp.llama_backend_init()
        with tempfile.TemporaryDirectory() as scratch:
            path = (kept or Path(scratch)) / f"{dtype}.gguf"
            if not path.exists():
                write_gguf(folder, dtype, path)
            settings = llama_cpp.llama_model_default_params()
            self.model = llama_cpp.llama_model_load_from_file(bytes(path), settings)
        assert self.model, f"llama.cpp cannot load {path}"

    def session(self, batch: int, length: int):
        settings = self.c.llama_context_default_params()
        settings.n_ctx = settings.n_batch = batch * -(-length // 256) * 256
        settings.n_seq_max, settings.kv_unified = batch, "unified" in self.flags
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = int("noflash" not in self.flags)
        self.context = self.c.llama_init_from_model(self.model, settings)
        self.batch, self.length = self.c.llama_batch_init(batch * length, 0, 1), 0
        return self

    def rewind(self, length: int) -> None:
        assert self.c.llama_memory_seq_rm(self.c.llama_get_memory(self.context), -1, length, -1)
        self.length = length

    def feed(self, rows: list[list[int]]) -> list[int]:
        batch, count = self.batch, len(rows[0])
        batch.n_tokens = len(rows) * count
        for sequence, row in enumerate(rows):
            for offset, token in enumerate(row):
                at = sequence * count + offset
                batch.token[at], batch.pos[at] = token, self.length + offset
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
                batch.logits[at] = offset == count - 1
        assert self.c.llama_decode(self.context, batch) == 0
        self.length += count
        lasts = range(count - 1, batch.n_tokens, count)
        logits = (self.c.llama_get_logits_ith(self.context, at) for at in lasts)
        return [int(np.ctypeslib.as_array(row, [self.vocabulary]).argmax()) for row in logits]


def write_gguf(folder: Path, dtype: str, path: Path) -> None:
    import gguf

    c, writer = Config.read(folder), gguf.GGUFWriter(path, "llama")
    writer.add_block_count(c.layers)
    writer.add_context_length(c.context)
    writer.add_embedding_length(c.hidden)
    writer.add_feed_forward_length(c.inner)
    writer.add_head_count(c.heads)
    writer.add_head_count_kv(c.kv_heads)
    writer.add_layer_norm_rms_eps(c.epsilon)
    writer.add_rope_dimension_count(c.dim)
    writer.add_rope_freq_base(c.frequencies[1] ** (-c.dim / 2))
    writer.add_vocab_size(c.vocabulary)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, c.layers)
    for file in folder.glob("model*.safetensors"):
        for name, tensor in load_file(file).items():
            if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
                tensor = tensor.view(-1, 2, c.dim // 2, c.hidden).transpose(1, 2).flatten(0, 2)
            kind = gguf.GGMLQuantizationType[dtype.upper() if tensor.dim() == 2 else "F32"]
            data = gguf.quantize(tensor.float().numpy(), kind)
            writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
