"""What each operation does, on one machine and between two."""

import importlib
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from distributed.ranks import passing

import pypto
from pypto import DT_FP32, DT_INT32, AtomicType, Tensor
from pypto import distributed as shmem
from pypto.error import PyptoError

ADD = AtomicType.ADD
EXAMPLES = Path(__file__).parents[2] / "examples" / "distributed"


@pytest.fixture(params=["cpu", "interpreter", "cpu, apart"])
def settings(request, monkeypatch):
    backend, _, is_apart = request.param.partition(",")
    monkeypatch.setenv("PYPTO_BACKEND", backend)
    return {"machines": [0, 1, 0, 1]} if is_apart else {}


@pytest.mark.sampled(cases=1)
def test_the_examples_on_four_ranks_and_on_pairs_that_overlap(settings, monkeypatch, exhaustive):
    monkeypatch.syspath_prepend(EXAMPLES)
    examples = [importlib.import_module(n) for n in ("collectives", "tensor_parallel", "moe")]

    def work(rank, _):
        pairs = [dist.new_group(x) for x in ([0, 2], [1, 3], [0, 1], [2, 3])]
        own = [x for x in pairs if x != dist.GroupMember.NON_GROUP_MEMBER]
        for group in dist.group.WORLD, *own * exhaustive:
            for example in examples:
                example.check(group, f"npu:{rank}")

    passing(work, 4, **settings)


def test_one_kernel_uses_two_groups_in_which_pes_are_positions(settings):
    @pypto.jit
    def swaps(x: Tensor(), out: Tensor(), names: list):
        for name in names:
            me, box = (
                shmem.my_symbolic_pe(name),
                shmem.create_shmem_tensor(name, 2, x.dtype, [1, 1]),
            )
            shmem.shmem_put(x, [0, 0], box, 1 - me)
            shmem.shmem_barrier_all(shmem.create_shmem_signal(name, 2))
            x = shmem.shmem_get(box, me) * 10 + me
        out[:] = x

    def work(rank, _):
        npu, pairs = torch.device("npu"), ([0, 2], [1, 3], [0, 1], [2, 3])
        groups = [dist.new_group(pair, backend="hccl") for pair in pairs]
        own = (group for group, pair in zip(groups, pairs) if rank in pair)
        names = [group._get_backend(npu).get_hccl_comm_name(rank) for group in own]
        swaps(x := torch.tensor([[rank]], dtype=torch.int32), out := torch.empty_like(x), names)
        return out.item()

    assert passing(work, 4, **settings) == [300, 201, 110, 11]


def test_windows_follow_the_rules_of_views(settings):
    @pypto.jit
    def kernel(x: Tensor(), numbers: Tensor(), out: Tensor(), group: str):
        other, box = (
            1 - shmem.my_symbolic_pe(group),
            shmem.create_shmem_tensor(group, 2, DT_FP32, [2, 4, 6]),
        )
        part = pypto.view(x, [3, 4], [0, 0], valid_shape=[numbers[0], 4])
        window = shmem.shmem_view(box, [1, 3, 4], [1, 1, 3])
        pypto.experimental.shmem_store(part, [0, 0, 0], window, other)  # one column falls outside
        shmem.shmem_clear_data(box, [1, 1, 1], [0, 0, 0])
        for _ in pypto.loop(3):
            shmem.shmem_barrier_all(shmem.create_shmem_signal(group, 2))
        shmem.shmem_clear_data(box, [1, 1, 1], [1, 1, 4])
        shmem.shmem_barrier_all(box)
        out[0:, :, :] = shmem.shmem_get(box, other)
        out[2:, :, :] = shmem.shmem_get(window, other, [1, 4, 2], [0, 1, 1])
        load, shape = pypto.experimental.shmem_load, [1, 4, 6]
        out[3:, :, :] = load(box, other, shape, [1, 2, 3], valid_shape=[1, numbers[0], 4])
        out[4:, :, :] = load(box, other, shape, [0, 0, 0], valid_shape=[1, numbers[1], 6])

    def work(rank, group):
        x, out = torch.arange(1.0, 13).view(3, 4) + 100 * rank, torch.full((5, 4, 6), -1.0)
        kernel(x, torch.tensor([2, 0], dtype=torch.int32), out, group)
        expected = torch.full_like(out, -1)
        expected[:2], expected[3, :2, :4] = 0, 0
        expected[1, 1:3, 3:] = x[:2, :3]
        expected[1, 1, 4] = 0
        expected[2, :2, :2], expected[3, :2, :3] = expected[1, 2:, 4:], expected[1, 2:, 3:]
        assert torch.equal(out, expected)

    passing(work, backend="gloo", **settings)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16, torch.bfloat16])
def test_concurrent_adds_all_land_in_a_buffer_that_starts_as_zeros(dtype):
    @pypto.jit
    def kernel(x: Tensor(), out: Tensor(), group: str):
        for round in pypto.loop(4):  # from the second or third on, the memory has been used
            total = shmem.create_shmem_tensor(group, 3, x.dtype, x.shape)
            for _ in pypto.loop(40):
                shmem.shmem_put(x, [0, 0], total, 0, put_op=ADD)
            shmem.shmem_barrier_all(total)
            out[round:, :] = shmem.shmem_get(total, 0)

    def work(rank, group):
        x = torch.full((1, 20_000), rank + 1, dtype=dtype)
        kernel(x, out := x.new_empty(4, 20_000), group)
        return out.unique().tolist()

    assert passing(work, 3) == [[240]] * 3


def test_counters_are_told_apart_set_added_to_and_cleared(settings):
    @pypto.jit
    def kernel(out: Tensor(), group: str):
        box, meeting = (
            shmem.create_shmem_tensor(group, 2, DT_INT32, [2, 4]),
            shmem.create_shmem_signal(group, 2),
        )
        me, token = shmem.my_symbolic_pe(group), pypto.tensor([1, 1], DT_INT32)
        if me == 0:
            token[:] = shmem.shmem_signal(box, 5, 9, target_pe=1)
        for src_pe, column, value in (0, 0, 3), (1, 0, 4), (0, 2, -5):
            shmem.shmem_signal(box, src_pe, value, [2, 2], [0, column], target_pe=-1, sig_op=ADD)
            shmem.shmem_signal(box, 7, value, target_pe=1 - me, pred=[token])
        for src_pe, column, value in (0, 0, 6), (1, 0, 8), (0, 2, -10):
            shmem.shmem_wait_until(box, src_pe, value, [2, 2], [0, column], clear_signal=src_pe)
        shmem.shmem_wait_until(box, 7, -5)
        shmem.shmem_wait_until(box, 1, 0, [2, 2], [0, 0])
        shmem.shmem_wait_until(box, 0, 6, [2, 2], [0, 0])
        shmem.shmem_clear_signal(box)
        shmem.shmem_clear_signal(meeting)
        shmem.shmem_barrier_all(meeting)
        out[:] = shmem.shmem_wait_until(box, 7) * 0 + me

    def work(rank, group):
        kernel(out := torch.full((1, 1), 9, dtype=torch.int32), group)
        return out.item()

    assert passing(work, **settings) == [0, 1]


def test_a_recorded_loop_may_branch_on_what_it_receives(settings):
    def work(rank, group):
        x, out = (pypto.tensor([3, 2], DT_INT32) for _ in range(2))
        with pypto.function("recorded", x, out):
            me = shmem.my_symbolic_pe(group)
            for i in pypto.loop(3):
                box = shmem.create_shmem_tensor(group, 2, DT_INT32, [1, 2])
                shmem.shmem_put(x[i : i + 1, :], [0, 0], box, 1 - me)
                shmem.shmem_barrier_all(box)
                received = shmem.shmem_get(box, me)
                out[i:, :] = received * 2 if pypto.cond(received[0, 0] % 2 == 0) else received
        data = torch.arange(6, dtype=torch.int32).view(2, 3).T.contiguous() + rank
        pypto.runtime._device_run_once_data_from_host(*map(pypto.from_torch, (data, data)))
        return data.tolist()

    expected = [[[1, 4], [4, 10], [3, 6]], [[0, 6], [1, 4], [4, 10]]]
    assert passing(work, **settings) == expected


@pypto.jit
def hand_over(x: Tensor(), group: str):
    """PE 0 leaves one row with PE 1 and keeps another for it, and waits for nothing."""
    box = shmem.create_shmem_tensor(group, 2, x.dtype, [1, 4])
    if shmem.my_symbolic_pe(group) == 0:
        for pe in range(2):
            shmem.shmem_put(x[pe : pe + 1, :], [0, 0], box, pe)
        shmem.shmem_signal(box, 0, 1, target_pe=1)
    else:
        shmem.shmem_wait_until(box, 0, 1)
        for pe in range(2):
            x[pe:, :] = shmem.shmem_get(box, pe)


def test_a_rank_may_run_ahead_and_exit_before_another_begins(settings, tmp_path):
    def work(rank, group):
        while rank and not (tmp_path / "done").exists():
            time.sleep(0.02)
        time.sleep(0.3 * rank)
        tensors = [torch.arange(8.0).view(2, 4) * k * (1 - rank) for k in range(50)]
        for x in tensors:
            hand_over(x, group)
        (tmp_path / "done").touch()
        return torch.stack(tensors).tolist()

    sent, received = passing(work, **settings)
    assert sent == received and received[49][1] == [196, 245, 294, 343]


@pytest.mark.parametrize("kind", ["hccl", "gloo"])
def test_torchs_collectives_take_npu_tensors(kind):
    def work(rank, _):
        x = torch.arange(4.0, device=f"npu:{rank}") + rank
        results = [x.clone(), x.clone(), x.new_empty(8), x.new_empty(2), torch.empty_like(x)]
        dist.all_reduce(results[0], async_op=True).wait()
        dist.broadcast(results[1], 1)
        dist.all_gather(list(results[2].chunk(2)), x)
        dist.reduce_scatter_tensor(results[3], x)
        dist.all_to_all_single(results[4], x)
        dist.barrier()
        dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
        dist.all_gather_object(objects := [None, None], rank)
        dist.destroy_process_group()
        return [y.tolist() for y in (*results, x)] + objects

    assert passing(work, backend=kind)[1] == [
        *([1, 3, 5, 7], [1, 2, 3, 4], [0, 1, 2, 3, 1, 2, 3, 4], [5, 7], [2, 3, 3, 4]),
        *([0, 1, 2, 3], 0, 1),
    ]


def test_hccl_does_not_disturb_a_group_that_is_named_by_device(monkeypatch):
    # Torch's own test utilities register this one, which does disturb it.
    monkeypatch.delitem(dist.Backend._plugins, "FAKE", raising=False)
    assert passing(lambda *_: dist.group.WORLD.name(), 1, backend="cpu:gloo") == ["gloo"]


@pytest.mark.parametrize(
    "misuse, text",
    [
        (lambda x, box, flag: shmem.create_shmem_signal("", 2), "1 to 127 characters"),
        (lambda x, box, flag: shmem.my_symbolic_pe("g" * 128), "1 to 127 characters"),
        (lambda x, box, flag: shmem.create_shmem_signal("other", 0), "at least one PE"),
        (lambda x, box, flag: shmem.create_shmem_signal("nowhere", 3), "has 2 ranks"),
        (lambda x, box, flag: shmem.create_shmem_tensor("nowhere", 2, DT_FP32, [4]), "2 to 4"),
        (lambda x, box, flag: shmem.create_shmem_tensor("a", 2, pypto.DT_INT8, [4, 4]), "DT_INT8"),
        (lambda x, box, flag: shmem.shmem_view(flag, [1, 1], [0, 0]), "has none"),
        (lambda x, box, flag: shmem.shmem_put(x, [0, 0], flag, 0), "has none"),
        (lambda x, box, flag: shmem.shmem_get(flag, 0), "has none"),
        (lambda x, box, flag: shmem.shmem_get(x, 0), "needs a ShmemTensor"),
        (lambda x, box, flag: shmem.shmem_put(x, [0, 0], box, 0), "cannot write DT_FP16"),
        (lambda x, box, flag: shmem.shmem_put(x, [0], box, 0, put_op=ADD), "needs 2 entries"),
        (
            lambda x, box, flag: shmem.shmem_wait_until(box, 0, cmp=pypto.OpType.GE),
            "only OpType.EQ",
        ),
        (lambda x, box, flag: shmem.shmem_wait_until(box, 0, 1, [3, 4], [0, 0]), "that divides"),
        (lambda x, box, flag: shmem.shmem_barrier_all(flag, [3]), "needs a Tensor"),
        (lambda x, box, flag: None, "in no group named 'nowhere'"),
    ],
)
def test_refusals(misuse, text):
    @pypto.jit
    def kernel(x: Tensor()):
        box = shmem.create_shmem_tensor("nowhere", 2, DT_FP32, [4, 4])
        misuse(x, box, shmem.create_shmem_signal("nowhere", 2))

    with pytest.raises(PyptoError, match=text) as caught:
        kernel(torch.ones(4, 4).half())
    assert f"{__file__}:" in str(caught.value)
