"""What programs write for CUDA. Pytest runs this in a process of its own."""

import io
import pickle
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn, zeros
from torch.cuda.amp import autocast, custom_bwd, custom_fwd
from torch.testing import assert_close

import pypto
import torch_npu.contrib.transfer_to_npu  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:.*CUDA:UserWarning", "ignore::FutureWarning")
FIRST, SECOND = torch.device("npu:0"), torch.device("npu:1")


def test_devices():
    device = torch.device("cuda", 1)
    assert device == SECOND == torch.device("cuda:1") and type(device) is torch.device
    assert pickle.loads(pickle.dumps(device)) == device
    x = zeros(2, device=device)
    assert x.device == device and x.to("cuda:1") is x and x.new_ones(1, device="cuda").is_cuda
    assert torch.ones(1).cuda(1).device == torch.ones(1).cuda("cuda:1").device == SECOND
    assert torch.as_tensor([1.0], device="cuda").device == FIRST and not x.cpu().is_cuda
    assert nn.Linear(1, 1).cuda().weight.is_cuda and nn.Linear(1, 1, device="cuda").weight.is_cuda
    assert x.cpu().untyped_storage().cuda().is_cuda
    with torch.cuda.device(1):
        assert torch.cuda.current_device() == 1 and torch.rand(1, device="cuda").device == SECOND
    with torch.device("cuda"):
        assert torch.ones(1).device == FIRST


def test_questions():
    assert torch.cuda.is_available() and torch.cuda.is_initialized()
    assert torch.cuda.device_count() == 16 and torch.cuda.get_device_capability() >= (8, 0)
    assert torch.cuda.get_device_properties(0).name == torch.cuda.get_device_name("cuda:0")
    before = torch.cuda.memory_allocated("cuda")
    x = torch.ones(1024, device="cuda")
    assert torch.cuda.memory.memory_allocated() == before + x.nbytes


def test_defaults():
    torch.set_default_device("cuda")
    assert torch.ones(1).is_cuda
    torch.set_default_tensor_type(torch.cuda.DoubleTensor)
    assert isinstance(torch.ones(1), torch.cuda.DoubleTensor)
    torch.set_default_tensor_type("torch.FloatTensor")
    assert torch.ones(1).type() == "torch.FloatTensor"


def test_tensor_types():
    x = torch.cuda.LongTensor([1, 2])
    assert (
        x.device == FIRST and x.tolist() == [1, 2] and torch.cuda.FloatTensor(2, 3).shape == (2, 3)
    )
    for kind in torch.cuda.HalfTensor, "torch.cuda.HalfTensor":
        assert isinstance(x.cpu().type(kind), torch.cuda.HalfTensor)
    assert not isinstance(x, torch.cuda.HalfTensor) and torch.ones(1).type(x.type()).is_cuda


def test_random_states():
    torch.cuda.manual_seed_all(1)
    state = torch.cuda.get_rng_state()
    with torch.random.fork_rng(device_type="cuda"):
        first = torch.randn(4, device="cuda")
    assert torch.equal(first, torch.randn(4, device="cuda"))
    torch.cuda.set_rng_state(state)
    assert torch.equal(first, torch.randn(4, device="cuda"))
    assert torch.cuda.default_generators[0].initial_seed() == 1
    torch.cuda.seed_all()
    assert torch.cuda.initial_seed() != 1
    own = [torch.Generator(device="cuda").manual_seed(2) for _ in range(2)]
    assert torch.equal(*(torch.randn(4, device="cuda", generator=x) for x in own))


def test_streams_events_and_graphs():
    side, x, graph = torch.cuda.Stream(), torch.ones(2).cuda(), torch.cuda.CUDAGraph()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        x.record_stream(side)
    with torch.cuda.graph(graph):
        y = x * 2
    x.fill_(3)
    graph.replay()
    end.record()
    assert y.tolist() == [6, 6] and start.elapsed_time(end) > 0
    layer = torch.cuda.make_graphed_callables(nn.Linear(2, 1).cuda(), (x,))
    layer(y).backward()
    assert layer.weight.grad.tolist() == [[6, 6]]


def test_amp():
    class Square(torch.autograd.Function):
        @staticmethod
        @custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @custom_bwd
        def backward(ctx, gradient):
            return gradient

    x = torch.ones(2, 2, device="cuda", requires_grad=True)
    with autocast():
        assert torch.is_autocast_enabled() and torch.get_autocast_gpu_dtype() == (x @ x).dtype
        assert (x @ x).dtype == torch.float16 and Square.apply(x @ x).dtype == torch.float32
        with torch.autocast("cuda", enabled=False):
            assert (x @ x).dtype == torch.float32
    for scaler in torch.amp.GradScaler(), torch.amp.GradScaler("cuda"):
        optimizer = torch.optim.SGD([x], lr=1, foreach=True)
        scaler.scale((x.half() * 2).sum()).backward()  # which overflows
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2**15 and x.eq(1).all()


def test_checkpoints(monkeypatch):
    def load(**options):
        return torch.load(io.BytesIO(file.getvalue()), **options).device

    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
        torch.save(torch.ones(2), file := io.BytesIO())
    assert load() == SECOND and load(map_location="cpu").type == "cpu"
    assert load(map_location={"cuda:1": "cuda:0"}) == load(map_location="cuda") == FIRST
    torch.save(torch.ones(2).cuda(), file := io.BytesIO())
    assert load(map_location={"cuda:0": "cuda:1"}) == SECOND
    assert load(map_location=lambda storage, location: storage.cuda(1)) == SECOND


def test_profiles():
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CUDA]) as profile, torch.cuda.nvtx.range("step"):
        torch.ones(2).cuda().sum()
    table = profile.key_averages().table(sort_by="cuda_time_total")
    assert "step" in table and "aten::sum" in table


def test_loaders_and_data_parallel():
    data, layer = torch.randn(6, 2), nn.Linear(2, 2)
    expected = layer(data)
    model = nn.DataParallel(layer).cuda()
    batches = torch.utils.data.DataLoader(data, batch_size=3, pin_memory=True)
    assert_close(torch.cat([model(x) for x in batches]).cpu(), expected)


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl", "gloo", None])
def test_groups(backend):
    assert dist.is_nccl_available()
    options = {"rank": 0, "world_size": 1, "device_id": torch.device("cuda:0")}
    dist.init_process_group(backend, store=dist.HashStore(), **options)
    try:
        x, objects = torch.ones(2).cuda(), [None]
        dist.all_reduce(x, group=dist.new_group([0], backend="nccl"))
        dist.all_reduce(x, dist.ReduceOp.AVG)
        dist.all_gather_object(objects, "text")
        dist.barrier(device_ids=[0])
        source, gathered = torch.ones(2**20).cuda(), torch.zeros(2**20).cuda()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_gather([gathered], source)
            last = gathered[-1] + 1
        assert not gathered.any()
        source.fill_(2)
        graph.replay()
        assert last == 3
        layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).cuda()
        model = nn.parallel.DistributedDataParallel(layers, [0], 0, find_unused_parameters=True)
        model(torch.randn(3, 2)).sum().backward()
        assert (
            x.tolist() == [1, 1] and objects == ["text"] and layers[1].bias.grad.tolist() == [3, 3]
        )
        del model  # Torch can deadlock if a model outlives its Gloo group.
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["inductor", pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_compiled_code_sees_what_eager_code_sees(backend):
    def function(x):
        assert x.is_cuda and torch.cuda.is_available()
        with torch.autocast("cuda", torch.bfloat16):
            y = x @ torch.ones(2, 2).cuda()
        with autocast():
            return y, x @ torch.ones(2, 2, device="cuda")

    x = torch.randn(2, 2).cuda()
    assert_close(torch.compile(function, backend=backend, fullgraph=True)(x), function(x))


def test_what_would_call_the_driver_knows_that_there_is_none():
    from torch.utils._triton import has_triton

    @pypto.jit
    def double(x: pypto.Tensor()):
        return x * 2.0

    assert double(torch.ones(2).cuda()).tolist() == [2, 2]
    assert has_triton() == (torch.backends.cuda.is_built() and torch._C._cuda_getDeviceCount() > 0)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_inductor_still_compiles_for_the_cpu():
    assert torch.compile(lambda x: x.relu() + 1)(torch.tensor([-1.0, 1])).tolist() == [1, 2]


def test_a_training_script(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpt.py", str(tmp_path), "--dtype=float16", "--compile"])
    runpy.run_path(Path(__file__).with_name("gpt.py"))
    assert capsys.readouterr().out == "npu:0 torch.float16 True [3, 4, 5, 6, 7, 8]\n"


@pytest.mark.slow
def test_transformers():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config), torch.tensor([[3, 4, 5]])
    expected = model.generate(prompt, max_new_tokens=3)
    assert model.cuda().generate(prompt.cuda(), max_new_tokens=3).tolist() == expected.tolist()
