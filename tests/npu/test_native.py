"""The device's native back end: who owns what, and what follows an operator's aliases."""

import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import torch_npu

DEVICE = "npu:9"
CALLS = {
    "new result": lambda x: x + x,
    "in place": lambda x: x.mul_(x),
    "list": lambda x: torch.cat([x, x.t(), x]),
    "list with None": lambda x: x[:, x[0].long() * 0],
    "list of results": lambda x: torch._foreach_add([x, x], [x, x]),
    "several results": lambda x: x.sort(),
    "growing out": lambda x: torch.add(x, x, out=x.new_empty(0)),
    "many axes": lambda x: torch.neg(x.view(1, 1, 1, 2, 2, 2, 2), out=x.new_empty(0)),
    "python function": lambda x: x.topk(2),
    "to the cpu": lambda x: x.cpu(),
    "slice of a storage": lambda x: x.new_empty(0).set_(x.untyped_storage()[16:32]) * 2,
}
FAILURES = {
    "in c++": lambda x: x + x[:3],
    "in a list": lambda x: torch.cat([x, x[0]]),
    "in python": lambda x: x.gather(0, x.long() + 99),
    "of a result": lambda x: x.to_sparse(),
    "of a device": lambda x: x.to("npu:16"),
}


def leaves(result):
    return [x.cpu() for x in torch.utils._pytree.tree_leaves(result)]


@pytest.mark.parametrize("name", [*CALLS, *FAILURES])
def test_a_call_gives_up_all_that_it_took(name):
    host, before = torch.randn(4, 4), torch.npu.memory_allocated(DEVICE)
    x = host.to(DEVICE)
    if name in CALLS:
        assert_close(leaves(CALLS[name](x)), leaves(CALLS[name](host)))
    else:
        with pytest.raises((RuntimeError, IndexError)):
            FAILURES[name](x)
    reference = weakref.ref(x)
    del x
    assert reference() is None and torch.npu.memory_allocated(DEVICE) == before
    assert torch.npu.current_device() == 0


def test_a_tensor_that_grew_before_an_error_keeps_its_memory():
    x, out = torch.ones(5000, device=DEVICE), torch.ones(1, device=DEVICE)[:0]
    with pytest.raises((RuntimeError, IndexError)):
        torch.take(x, x.long() * 9999, out=out)
    assert out.untyped_storage().nbytes() >= out.nbytes and out.fill_(2).sum() == 2 * out.numel()


def test_overlap_is_refused_as_on_the_cpu():
    x = torch.arange(5.0, device=DEVICE)
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_script_keeps_its_list_and_the_values_below_the_arguments():
    def twice(x: torch.Tensor):
        both = [x, x]
        return torch.cat(both), both, x.device, torch.ones(1), x + 1

    with torch.inference_mode():
        joined, both, device, host, _ = torch.jit.script(twice)(torch.ones(2, device=DEVICE))
    assert joined.device == both[1].device == device == torch.device(DEVICE) and host.is_cpu


def test_an_operator_of_a_library_runs_its_cpu_kernel():
    @torch.library.custom_op("test_native::shift", mutates_args=["y"], device_types="cpu")
    def shift(xs: list[torch.Tensor], y: torch.Tensor) -> torch.Tensor:
        y.numpy()[:] += 1
        return torch.from_numpy(xs[0].numpy() + xs[1].numpy())

    x, y = torch.ones(2, device=DEVICE), torch.zeros(2, device=DEVICE)
    result = shift([x, x], y)
    assert result.device == x.device and result.tolist() == [2, 2] and y.tolist() == [1, 1]


def test_threads_share_tensors_and_keep_their_own_devices():
    weight, before = torch.ones(64, device=DEVICE), torch.npu.memory_allocated(DEVICE)

    def work(index):
        torch.npu.set_device(index)
        for _ in range(2000):
            total = torch.cat([weight, weight * 2]).sum()
        return total.item(), torch.ones(1).to("npu").device.index

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [(192, k) for k in range(4)]
    assert torch.npu.memory_allocated(DEVICE) == before


def test_backward_selects_the_device_of_each_node():
    seen, x = [], torch.ones(2, device=DEVICE, requires_grad=True)
    (y := x * 2).register_hook(lambda _: seen.append(torch.npu.current_device()))
    y.to("npu:2").sum().backward()
    assert seen == [9] and torch.npu.current_device() == 0 and x.grad.tolist() == [2, 2]


def test_a_storage_shrinks_and_grows_under_its_tensors():
    x, before = torch.ones(1000, device=DEVICE), torch.npu.memory_allocated(DEVICE)
    storage = x.untyped_storage().resize_(0)
    assert torch.npu.memory_allocated(DEVICE) == before - 4000
    assert storage.device == x.device and x.resize_(2).fill_(1).sum() == 2
    x.resize_(1000).untyped_storage().resize_(0).resize_(4000)
    assert x.fill_(3).sum() == 3000 and x[1:].device == storage.device == torch.device(DEVICE)
    assert torch._C.StorageBase.new(storage).device.type == "npu"
    assert torch.UntypedStorage([7]).npu(4).device == torch.device("npu:4")


def test_the_accelerator_counts_what_the_device_does():
    torch.accelerator.reset_peak_memory_stats(DEVICE)
    torch.npu.reset_accumulated_memory_stats(DEVICE)
    before = torch.accelerator.memory_allocated(DEVICE)
    torch.empty(1000, device=DEVICE)
    assert torch.accelerator.max_memory_allocated(DEVICE) == before + 4000
    stats = torch.npu.memory_stats(DEVICE)
    assert stats["allocated_bytes.all.allocated"] == stats["allocated_bytes.all.freed"] == 4000


def test_the_cpus_autocast_leaves_the_device_alone():
    x = torch.randn(40, 2, 4, device=DEVICE)
    recurrent = torch.nn.LSTM(4, 4, device=DEVICE)
    attention = torch.nn.MultiheadAttention(4, 2, batch_first=True, device=DEVICE).eval()
    with torch.no_grad():
        expected = recurrent(x), attention(x, x, x)
        with torch.autocast("cpu"):
            assert_close((recurrent(x), attention(x, x, x)), expected, rtol=0, atol=0)
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16


def test_memory_may_be_pinned():
    torch.npu.init()
    assert torch.ones(3).pin_memory()[1:].is_pinned() and not torch.ones(3).is_pinned()
    torch_npu.npu.init()
    assert torch.ones(3, pin_memory=True).to(DEVICE, non_blocking=True).sum() == 3


@pytest.mark.parametrize("work", ["forward", "backward"])
def test_no_interrupt_is_lost(work):
    weight = torch.ones(4, 4, device=DEVICE, requires_grad=work == "backward")
    (weight @ weight).sum().requires_grad_().backward()
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(30):
            with pytest.raises(KeyboardInterrupt):
                end = time.process_time() + 2
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                while time.process_time() < end:
                    (weight @ weight * weight).sum().requires_grad_().backward()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert torch.is_grad_enabled() and torch.npu.current_device() == 0
