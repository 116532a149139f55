"""The npu device, as ordinary PyTorch code meets it."""

import contextlib
import copy
import gc
import inspect
import io
import json
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn
from torch.testing import assert_close

import pypto
import torch_npu
from pypto.tools.checker import check


@pypto.jit
def double(x: pypto.Tensor(), out: pypto.Tensor()):
    out[:] = x * 2.0


def test_moving_copies_between_devices_but_not_within_one():
    host = torch.arange(6.0)
    x = host.npu()
    assert type(x) is torch.Tensor and x.is_npu and x.device == torch.device("npu:0")
    assert x.npu() is x and x.to("npu") is x and x.to("npu:0") is x and x.to(0) is x
    assert x.data_ptr() % 64 == 0
    back, other = x.cpu(), x.to("npu:1")
    x.zero_()
    assert host.tolist() == back.tolist() == other.tolist() == list(range(6))


@pytest.mark.parametrize("name", [3, "3", "npu:3", torch.device("npu", 3)])
def test_the_selected_device_gets_new_tensors(name):
    with torch.npu.device(name):
        torch.npu.set_device(-1)
        x = torch.ones(2, device="npu")
        assert torch.npu.current_device() == x.device.index == torch.ones(2).npu().device.index == 3
        assert x.to("npu") is x and (x + 1).device == x.device
        assert torch.ones(2).to("npu").device == torch.tensor(1, device="npu").device == x.device
    assert torch.npu.current_device() == 0 and x.npu() is x


@pytest.mark.parametrize(
    "misuse, error, text",
    [
        (lambda x: torch.zeros(1, device="npu:16"), RuntimeError, "the last is npu:15"),
        (lambda x: torch.npu.set_device("cpu"), ValueError, "expected an npu device"),
        (lambda x: x.numpy(), TypeError, "can't convert npu:0"),
        (lambda x: x.to_sparse(), RuntimeError, "no sparse"),
        (lambda x: x.set_(torch.ones(3)), RuntimeError, "different device"),
        (lambda x: x.as_strided([9], [1]), RuntimeError, "out of bounds"),
        (lambda x: torch_npu.npu_nms_v4, AttributeError, "does not provide 'npu_nms_v4'"),
        (lambda x: torch.npu.set_aoe, AttributeError, "does not provide 'set_aoe'"),
    ],
)
def test_misuse_raises(misuse, error, text):
    with pytest.raises(error, match=text):
        misuse(torch.ones(4).npu())


def test_views_follow_a_tensor_that_grows():
    x = torch.arange(4.0).npu()
    tail = x[2:]
    x.resize_(100_000)[3] = 9
    assert tail.tolist() == [2, 9]


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bfloat16, torch.float64])
def test_python_numbers_promote_as_on_the_cpu(dtype):
    x = torch.arange(1, 7).to(dtype)
    for f in lambda t: t % 4, lambda t: 2**t, lambda t: 1.1 - t, lambda t: t.where(t > 2, 0.3):
        assert_close(f(x.npu()).cpu(), f(x), rtol=0, atol=0)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("trip", [saved_and_loaded, copy.deepcopy])
def test_a_round_trip_keeps_the_device_and_shared_memory(trip):
    x = torch.arange(6.0, device="npu:2")
    whole, part = trip([x, x[4:]])
    part.zero_()
    assert whole.device == x.device and whole.tolist() == [0, 1, 2, 3, 0, 0] and x[5] == 5
    assert pickle.loads(pickle.dumps(x)).tolist() == x.tolist()


def test_storages_can_be_made_and_resized():
    storage = torch.UntypedStorage([1, 2, 3], device="npu")
    assert storage.resize_(5000).tolist()[:3] == [1, 2, 3] and storage.new().device.type == "npu"


@pytest.mark.parametrize("device", ["npu:0", "npu:5"])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_module_moves_and_has_the_gradients_of_the_cpu(layer, device):
    model, x = layer(4, 3), torch.randn(5, 2, 4)
    twin = copy.deepcopy(model)
    parameters = list(twin.parameters())
    twin.to(device)(x.to(device))[0].square().sum().backward()
    model(x)[0].square().sum().backward()
    for ours, theirs in zip(parameters, model.parameters()):
        assert ours.grad.device == torch.device(device)
        assert_close(ours.grad.cpu(), theirs.grad)


def test_backward_works_on_another_thread_and_survives_a_hook_that_raises():
    x = torch.ones(3, device="npu:1", requires_grad=True)
    thread = threading.Thread(target=(x * 3).sum().backward)
    thread.start()
    thread.join()
    assert x.grad.tolist() == [3, 3, 3]
    x.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        x.sum().backward()


def test_autocast_lowers_products_and_widens_sums():
    x = torch.randn(4, 4).npu()
    with torch.autocast("npu", torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16 and (x @ x).softmax(0).dtype == torch.float32


def test_draws_are_seeded_and_leave_the_cpus_sequence_alone():
    expected = torch.rand(3)
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(F.dropout(torch.randn(50, device="npu")))
        assert torch.equal(torch.rand(3), expected)
    assert torch.equal(*draws) and not torch.equal(draws[0], torch.randn(50, device="npu"))
    own = [torch.rand(3, device="npu", generator=torch.Generator("npu")) for _ in range(2)]
    assert torch.equal(*own) and isinstance(torch.default_generator, torch.Generator)


def test_the_device_does_not_repeat_the_cpus_draws():
    torch.manual_seed(3)
    assert not torch.equal(torch.randn(50), torch.randn(50, device="npu").cpu())
    assert torch.npu.initial_seed() == 3


@pytest.mark.parametrize("draw", [F.dropout, torch.poisson, lambda x: F.rrelu(-x, training=True)])
def test_a_draw_never_touches_the_cpus_generator(draw, monkeypatch):
    x, before, own = torch.ones(50).npu(), torch.get_rng_state(), torch.npu.get_rng_state()
    monkeypatch.delattr(torch, "default_generator")  # another thread could be drawing from it
    draw(x)
    monkeypatch.undo()
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(torch.npu.get_rng_state(), own)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_mask_of_dropout(reentrant):
    x = torch.ones(200, device="npu", requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(F.dropout, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y) and set(y.tolist()) == {0, 2}


def test_a_norm_does_not_overflow_under_autocast():
    x = torch.full((1, 70000), 300.0).half().npu()
    with torch.autocast("npu", torch.float16):
        assert F.cosine_similarity(x, x).item() == pytest.approx(1, abs=1e-2)


def test_threads_do_not_repeat_each_others_draws():
    x = torch.ones(20_000, device="npu")
    with ThreadPoolExecutor(2) as pool:
        masks = pool.map(lambda _: tuple(F.dropout(x).cpu()[:64].tolist()), range(200))
    assert len(set(masks)) == 200


def test_two_fp16_draws_add_exactly():
    a, b = torch.rand(2, 4096, dtype=torch.float16, device="npu")
    assert torch.equal((a + b).float(), a.float() + b.float())
    assert a.min() >= 0 and a.max() < 1 and abs(a.float().mean() - 0.5) < 0.03
    assert torch.rand(4, dtype=torch.int32, device="npu").tolist() == [0] * 4


@pytest.mark.parametrize("largest", [True, False])
def test_topk_is_sorted_with_the_lower_index_first(largest):
    x = torch.randint(0, 4, (3, 200)).float()
    values, indices = x.npu().topk(70, largest=largest, sorted=False)
    expected = np.argsort(-x.numpy() if largest else x.numpy(), kind="stable")[:, :70]
    assert indices.tolist() == expected.tolist() and torch.equal(
        values.cpu(), x.gather(1, indices.cpu())
    )


def test_classes_may_be_int32_and_distances_fp16():
    x, classes = torch.randn(3, 4), torch.tensor([3, 0, 1])
    assert_close(F.cross_entropy(x.npu(), classes.int().npu()).cpu(), F.cross_entropy(x, classes))
    assert F.one_hot(classes.int().npu()).tolist() == F.one_hot(classes).tolist()
    half = x.half().npu()
    assert_close(torch.cdist(half, half).cpu(), torch.cdist(x, x).half(), atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_products_have_the_bits_of_a_tiled_kernel(dtype):
    @pypto.jit
    def product(a: pypto.Tensor(), b: pypto.Tensor(), out: pypto.Tensor()):
        for row in pypto.loop(0, a.shape[0], 16):
            out[row:, :] = pypto.matmul(a[row : row + 16, :], b, out.dtype)

    a, b = torch.randn(70, 1100).to(dtype).npu(), torch.randn(1100, 45).to(dtype).npu()
    product(a, b, out := a.new_empty(70, 45))
    assert_close(out.cpu(), (a.cpu().double() @ b.cpu().double()).to(dtype), rtol=0.01, atol=1e-3)
    batched = torch.bmm(a.view(2, 35, -1), b.expand(2, -1, -1)).view(70, 45)
    for result in a @ b, batched, F.linear(a, b.T.contiguous()):
        assert torch.equal(result, out)
    assert torch.equal(a[3] @ b, out[3])
    assert torch.equal(torch.mm(a, b, out_dtype=torch.float32).to(dtype), out)


@pytest.mark.parametrize("tool", ["check", "debug"])
def test_16_bit_products_have_those_bits_under_the_tools_too(tool, monkeypatch):
    @pypto.jit
    def product(a: pypto.Tensor(), b: pypto.Tensor(), out: pypto.Tensor()):
        out[:] = pypto.matmul(a, b, out.dtype)

    monkeypatch.setenv("PYPTO_DEBUG", str(int(tool == "debug")))
    a, b = torch.randn(64, 2048).half().npu(), torch.randn(2048, 64).half().npu()
    with check() if tool == "check" else contextlib.nullcontext():
        product(a, b, out := a.new_empty(64, 64))
        assert torch.equal(a @ b, out)


def test_a_kernel_takes_npu_tensors_in_place_and_autograd_notices():
    weight, x, out = (torch.ones(8).npu() for _ in range(3))
    loss = (weight.requires_grad_() * out).sum()
    double(x, out.npu())
    assert out.tolist() == [2] * 8
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_operators_that_are_kernels_work_in_the_middle_of_a_recording():
    a, b = pypto.tensor([8], pypto.DT_FP32), pypto.tensor([8], pypto.DT_FP32)
    with pypto.function("outer", a, b):
        table = torch.zeros(4, dtype=torch.int16).npu()
        table[torch.tensor([1, 3])] = 5
        b[:] = a * float(table.sum())
    x, out = torch.ones(8), torch.zeros(8)
    assert table.gather(0, torch.tensor([3])).item() == 5
    pypto.runtime._device_run_once_data_from_host(pypto.from_torch(x), pypto.from_torch(out))
    assert out.tolist() == [10] * 8


def test_the_checker_passes_by_operators_that_are_kernels():
    x = torch.ones(3, 5, dtype=torch.bfloat16).npu()
    with check("ascend910b", strict=True) as report:
        assert (x @ x.T).scatter(1, torch.tensor([[1]]), 0)[0].tolist() == [5, 0, 5]
    assert report.launches == 0


def test_a_format_is_a_tag_that_views_keep_and_kernels_see():
    x, nz = torch.randn(32, 16).npu(), torch_npu.Format.FRACTAL_NZ
    cast = torch_npu.npu_format_cast(x, 29)
    assert torch.equal(cast, x) and torch_npu.npu_format_cast(cast, nz) is cast
    for same in cast.reshape(16, 32), cast.contiguous(), cast.npu():
        assert torch_npu.get_npu_format(same) == 29
    assert pypto.from_torch(cast).format == pypto.TileOpFormat.TILEOP_NZ
    plain = [x, x.view(1, 2, 16, 16), x.view(1, 1, 2, 16, 16), torch_npu.npu_format_cast(x[0], nz)]
    assert [str(torch_npu.get_npu_format(t)) for t in plain] == ["ND", "NCHW", "NCDHW", "ND"]


def test_a_format_moves_to_the_device_and_not_back():
    cast = torch_npu.npu_format_cast(torch.randn(31, 16), 29)
    for moved in cast.npu(), cast.to("npu:1"), cast.npu().to("npu:1"):
        assert torch_npu.get_npu_format(moved) == 29 and torch.equal(moved.cpu(), cast)
        assert pypto.from_torch(moved).shape == [32, 16]
        assert torch_npu.get_npu_format(moved.cpu()) == 2


def test_memory_is_counted_and_freed_without_the_collector():
    gc.collect()
    before = torch.npu.memory_allocated(7)
    x = torch.ones(1000, device="npu:7").sin()
    assert torch.npu.memory_reserved(7) == before + 4000
    del x
    assert torch.npu.memory_allocated(7) == before


def test_streams_nest_and_events_time():
    outer, stream = torch.npu.current_stream(), torch.npu.Stream()
    start = outer.record_event()
    with torch.npu.stream(stream):
        stream.wait_stream(outer)
        stream.wait_event(start)
        assert torch.npu.current_stream() is stream and stream.npu_stream != outer.npu_stream
    assert torch.npu.current_stream() is outer and start.elapsed_time(stream.record_event()) > 0
    torch.npu.set_stream_limit(stream, cube_num=3)
    assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 3, "vector_core_num": 48}


def test_a_graph_does_nothing_until_it_is_replayed():
    x, total, graph = torch.ones(8).npu(), torch.zeros(8).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        assert torch.npu.is_current_stream_capturing()
        double(x + 1, out := torch.empty_like(x))
        total += out
        total[torch.zeros(1, dtype=torch.long, device="npu")] = -1
    assert not total.any() and not torch.npu.is_current_stream_capturing()
    graph.replay()
    x.fill_(4)
    graph.replay()
    assert out.tolist() == [10] * 8 and total.tolist() == [-1] + [14] * 7


def test_a_graph_holds_constants_draws_gradients_and_compiled_code():
    weight = torch.ones(2, device="npu", requires_grad=True)
    weight.grad, graph = torch.zeros_like(weight), torch.npu.NPUGraph()
    compiled = torch.compile(lambda x: x * 2, backend="eager", fullgraph=True)
    with torch.npu.graph(graph):
        table = torch.tensor([1.0, 2.0], device="npu").add_(1)
        (weight * table).sum().backward()
        noise, row = torch.rand(9, device="npu"), compiled(table).unsqueeze_(0)
    graph.replay()
    first = noise.clone()
    graph.replay()
    assert weight.grad.tolist() == [4, 6] and row.tolist() == [[4, 6]]
    assert not torch.equal(first, noise)


def test_a_graph_leaves_the_work_of_other_threads_alone():
    @pypto.jit
    def count(x: pypto.Tensor()):
        x[:] = x + 1.0

    own, other, launched = (torch.zeros(1, device="npu") for _ in range(3))
    with torch.npu.graph(graph := torch.npu.NPUGraph()), ThreadPoolExecutor(1) as pool:
        own.add_(1)
        pool.submit(lambda: (other.add_(1).item(), count(launched))).result()
    for _ in range(3):
        graph.replay()
    assert [x.item() for x in (own, other, launched)] == [3, 1, 1]


def test_a_graph_cannot_depend_on_values():
    x, graph = torch.ones(3).npu(), torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match="cannot be read"), torch.npu.graph(graph):
        x.add_(1).sum().item()
    assert x.tolist() == [1, 1, 1]
    with torch.npu.graph(graph):
        x.nonzero()
    x[0] = 0
    with pytest.raises(RuntimeError, match="cannot depend on data"):
        graph.replay()


@pytest.mark.parametrize(
    "misuse, text",
    [
        (lambda x: x.tolist(), "cannot be read"),
        (lambda x: torch.empty(3).copy_(x), "cannot be read"),
        (lambda x: torch.equal(x, x), "cannot be read"),
        (lambda x: torch.tensor([x[0], x[1]], device="npu"), "cannot be read"),
        (lambda x: torch.optim.Adam([x]).step(), "capturable"),
        (lambda x: torch.npu.set_rng_state(torch.npu.get_rng_state()), "cannot be set"),
    ],
)
def test_a_graph_refuses_what_a_replay_would_miss(misuse, text):
    x = torch.ones(3).npu()
    with pytest.raises(RuntimeError, match=text), torch.npu.graph(torch.npu.NPUGraph()):
        misuse(x)
    misuse(x)


def test_a_capture_leaves_no_draws_or_writes_behind():
    x, graph = torch.zeros(4, device="npu:2"), torch.npu.NPUGraph()
    with torch.random.fork_rng(device_type="npu"):
        expected = torch.rand(2, device="npu:2")
    with torch.npu.device(2), torch.npu.graph(graph):
        x.unsafe_chunk(2)[0].add_(torch.rand(2, device="npu"))
        host = x.to("cpu", non_blocking=True)
    assert not x.any()
    graph.replay()
    assert host.tolist() == [*expected.tolist(), 0, 0]


@torch.compiler.allow_in_graph
def doubled(x):
    out = torch.empty_like(x)
    if not isinstance(x, torch._subclasses.FakeTensor):
        double(x, out)
    return out


@pytest.mark.parametrize("name", ["torchair", "npugraph_ex", "inductor"])
def test_compile_back_ends_run_kernels(name):
    import torchair

    config = torchair.configs.compiler_config.CompilerConfig()
    config.mode = "reduce-overhead"
    backend = torchair.get_npu_backend(compiler_config=config) if name == "torchair" else name
    f = torch.compile(lambda x: doubled(x.sin()) + 1, backend=backend, fullgraph=True)
    x = torch.randn(8)
    assert_close(f(x.npu()).cpu(), 2 * x.sin() + 1)


def test_compiled_code_may_ask_about_the_device():
    def function(x):
        return x + torch.npu.is_available() + torch.npu.current_device()

    with torch.npu.device(2):
        assert torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(1)) == 3


def test_the_profiler_writes_a_trace_with_operators_and_kernels(tmp_path):
    p, x = torch_npu.profiler, torch.ones(8).npu()
    with p.profile(
        activities=[p.ProfilerActivity.NPU],
        experimental_config=p._ExperimentalConfig(profiler_level=p.ProfilerLevel.Level1),
        schedule=p.schedule(wait=0, warmup=1, active=1, repeat=1, skip_first=0),
        on_trace_ready=p.tensorboard_trace_handler(str(tmp_path), analyse_flag=True),
    ) as profile:
        for _ in range(2):
            double(x.sin(), x)
            profile.step()
    [trace] = tmp_path.iterdir()
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert {"aten::sin", "pypto::double"} <= names


def test_the_page_has_every_public_name():
    pages = (Path(__file__).parents[2] / "docs").glob("npu*.md")
    listed = set(re.findall(r"\w+", " ".join(page.read_text("utf-8") for page in pages)))
    listed |= {f"{name}_" for name in listed}
    values = {k: getattr(module, k) for module in (torch_npu, torch.npu) for k in dir(module)}
    names = {k for k, v in values.items() if k[0] != "_" and not inspect.ismodule(v)}
    assert names - listed == set()
