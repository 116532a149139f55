"""The Llama runner against transformers, on a tiny random checkpoint."""

import importlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pypto.runtime import linker

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "llama"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
# No size is a multiple of a slab, and the heads are not hidden / heads wide.
SIZES = {
    "hidden_size": 102,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "vocab_size": 258,
    "max_position_embeddings": 700,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture(scope="module")
def llama():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        names = "engine", "generate"
        yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})


def save(folder, **settings):
    """A random model with a tokenizer of bytes, in several files."""
    import tokenizers
    import transformers

    torch.manual_seed(0)
    settings = {**SIZES, "eos_token_id": None, **settings}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings)).eval()
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data.uniform_(0.5, 1.5)
        else:  # what BF16 and INT8 hold exactly, so that only activations are rounded
            codes = torch.randint(-127, 128, weight.shape)
            codes[:, 0] = 127
            weight.data = codes / 2 ** torch.randint(9, 12, (len(weight), 1))
    model.save_pretrained(folder, max_shard_size="500KB")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(alphabet, range(256))), []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    return SimpleNamespace(folder=folder, model=model.requires_grad_(False), tokenizer=tokenizer)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save(tmp_path_factory.mktemp("tiny llama"), rope_parameters=LLAMA3)


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "model")


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def greedy(tiny, prompt, count):
    tokens = tiny.model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return tokens[0, len(prompt) :].tolist()


def templated(tiny, prompt):
    messages = [{"role": "user", "content": prompt}]
    return tiny.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def logits_error(llama, tiny, dtype):
    """Of a ragged batch that is read in two steps, into shuffled pages full of NaN."""
    engine = llama.engine.Engine(llama.engine.Model(tiny.folder, dtype), 8)
    engine.keys.fill_(torch.nan), engine.values.fill_(torch.nan)
    engine.free = torch.randperm(8).tolist()
    steps = [(1, 1), (127, 2), (70, 200), (33, 1)]
    prompts = [torch.randint(258, (sum(counts),)).tolist() for counts in steps]
    requests = llama.engine.requests_for(engine.model.config, prompts, 1)
    assert all(map(engine.admit, requests))
    parts = []
    for counts in zip(*steps):
        logits, best = engine.step(list(zip(requests, counts)), all_logits=True)
        assert best == logits.argmax(-1).tolist()
        parts.append(logits.split(counts))
    ours = torch.cat([part for sequence in zip(*parts) for part in sequence])
    theirs = torch.cat([tiny.model(torch.tensor([prompt])).logits[0] for prompt in prompts])
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max()


@pytest.mark.sampled(cases=1)
@pytest.mark.parametrize(("dtype", "bound"), [("fp32", 1e-4), ("bf16", 0.04), ("int8", 0.04)])
def test_logits_equal_those_of_transformers(llama, tiny, dtype, bound):
    assert logits_error(llama, tiny, dtype) < bound


def test_tied_embedding_with_linear_rotary_scaling(llama, tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0}
    tied = save(tmp_path, tie_word_embeddings=True, rope_parameters=rope)
    assert logits_error(llama, tied, "fp32") < 1e-4


def test_a_small_cache_serves_a_ragged_batch_from_one_compilation(llama, tiny):
    engine = llama.engine.Engine(llama.engine.Model(tiny.folder, "fp32"), 6)
    list(engine.generate(llama.engine.requests_for(engine.model.config, [[5]], 1)))
    compilations = linker.statistics.compilations
    prompts = [torch.randint(258, (n,)).tolist() for n in (3, 600, 125, 1, 256, 695)]
    requests = llama.engine.requests_for(engine.model.config, prompts, 6)
    assert sum(request.pages_needed for request in requests) > 2 * 6
    assert max(len(step.grown) for step in engine.generate(requests)) > 1
    # The last answer ends with the context.
    assert [x.answer for x in requests] == [greedy(tiny, x, min(6, 700 - len(x))) for x in prompts]
    assert sorted(engine.free) == list(range(6))
    assert linker.statistics.compilations == compilations


def test_a_step_runs_no_torch_operator_that_computes(llama, tiny):
    engine = llama.engine.Engine(llama.engine.Model(tiny.folder, "fp32"), 1)
    steps = engine.generate(llama.engine.requests_for(engine.model.config, [[5, 6]], 2))
    next(steps)
    used = set()

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            used.add(function.__name__)
            return function(*args, **kwargs or {})

    with Spy():
        next(steps)
    inspections = {"__get__", "data_ptr", "is_contiguous", "is_conj", "is_neg", "size"}
    inspections |= {"dim", "untyped_storage"}  # for the format, once any tensor has had one
    assert used - inspections == {"tensor", "empty", "view", "tolist"}


def run(llama, folder, *arguments):
    llama.generate.main(["--model", str(folder), "--dtype", "fp32", *arguments])


def test_json_has_each_answer_up_to_its_end_token(llama, tiny, copy, capsys):
    prompts = "Hello", "naïve {{ 1 + 1 }} 你好\n"
    first, second = (greedy(tiny, templated(tiny, prompt), 8) for prompt in prompts)
    end = next(token for token in first[1:-1] if token not in second)
    edit(copy / "generation_config.json", eos_token_id=[257, end])
    run(llama, copy, *(f"--prompt={x}" for x in prompts), "--max-new-tokens=8", "--json")
    result = json.loads(capsys.readouterr().out)
    assert result.pop("decode_tokens_per_s") > 0
    assert result == {"tokens": [first[: first.index(end) + 1], second]}


def test_text_is_streamed_in_the_order_of_the_prompts(llama, tiny, capsys):
    run(llama, tiny.folder, "--prompt=one", "--prompt=two", "--max-new-tokens=20")
    text, summary = capsys.readouterr().out.rsplit("[", 1)
    answers = {x: greedy(tiny, templated(tiny, x), 20) for x in ("one", "two")}
    decoded = {x: tiny.tokenizer.decode(y, skip_special_tokens=True) for x, y in answers.items()}
    assert text == "".join(f"> {prompt}\n{answer}\n\n" for prompt, answer in decoded.items())
    assert summary.startswith("40 tokens") and summary.endswith("tokens per second]\n")


def test_sampling_departs_from_greedy_only_when_warm(llama, tiny, capsys):
    for temperature, same in ("1e-30", True), ("5", False):
        options = "--prompt=a", "--max-new-tokens=8", "--json", "--temperature", temperature
        run(llama, tiny.folder, *options)
        (answer,) = json.loads(capsys.readouterr().out)["tokens"]
        assert (answer == greedy(tiny, templated(tiny, "a"), 8)) == same


def setting(**settings):
    return lambda folder: edit(folder / "config.json", **settings)


def content(pattern, data):
    return lambda folder: next(folder.glob(pattern)).write_bytes(data)


def without(pattern):
    return lambda folder: next(folder.glob(pattern)).unlink()


@pytest.mark.parametrize(
    ("damage", "arguments", "cause"),
    [
        (setting(model_type="gpt2"), [], "unsupported architecture 'gpt2'"),
        (setting(attention_bias=True), [], "unsupported setting attention_bias=true"),
        (setting(hidden_act="gelu"), [], 'unsupported setting hidden_act="gelu"'),
        (setting(rope_scaling={"type": "yarn"}), [], "unsupported setting rope_type='yarn'"),
        (setting(rope_scaling={"type": "linear"}), [], "malformed setting: 'factor'"),
        (setting(num_key_value_heads=4), [], "6 heads of size 20, 4 KV heads"),
        (setting(hidden_size="102"), [], "positive integer hidden_size"),
        (setting(intermediate_size=64), [], "config.json implies (64, 102)"),
        (setting(vocab_size=100), [], "which the model lacks"),
        (content("config.json", b"{"), [], "config.json: Expecting"),
        (content("*.safetensors", b"version https://git-lfs"), [], ".safetensors: "),
        (content("chat_template.jinja", b"{{ raise_exception('no\nway') }}"), [], "failed: no way"),
        (without("config.json"), [], "config.json: No such file"),
        (without("tokenizer.json"), [], "tokenizer.json: No such file"),
        (without("*.safetensors"), [], "lacks the tensor"),
        (shutil.rmtree, [], "is not a folder"),
        (setting(), ["--prompt", "x" * 700], "prompt 2 has 718 tokens"),
        (setting(), ["--prompt", "caf\udce9"], "not valid UTF-8"),
        (setting(), ["--cache-tokens=128"], "the cache holds 128"),
    ],
)
def test_a_refusal_is_one_line_that_names_the_cause(llama, copy, capsys, damage, arguments, cause):
    damage(copy)
    with pytest.raises(SystemExit) as refusal:
        run(llama, copy, "--prompt=hi", "--json", *arguments)
    assert cause in refusal.value.code and "\n" not in refusal.value.code
    assert capsys.readouterr().out == ""
