"""The patterns that real kernels are made of, in every front end."""

from contextlib import nullcontext

import pytest
import torch
from forms import FORMS, run
from torch.testing import assert_close

import pypto
from pypto import DT_FP32, cond, is_loop_begin, is_loop_end, loop, view
from pypto.tools.checker import check

every_form = pytest.mark.parametrize("form", FORMS)


@pytest.fixture(autouse=True, params=["interpreter", "cpu", "debugged", "checked"])
def way(request, monkeypatch):
    """The checker must find no error in any of these."""
    monkeypatch.setenv("PYPTO_BACKEND", "cpu" if request.param == "cpu" else "interpreter")
    monkeypatch.setenv("PYPTO_DEBUG", str(int(request.param == "debugged")))
    with check() if request.param == "checked" else nullcontext():
        yield


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@every_form
@pytest.mark.parametrize("blocks", [1, 3])
def test_state_is_declared_empty_and_set_in_the_first_iteration(form, blocks):
    def body(x, out):
        for b in loop(2):
            acc = pypto.tensor([4, 8], DT_FP32)
            for j in loop(x.shape[0] // 4, unroll_list=[8, 4, 1]):
                part = x[j * 4 : j * 4 + 4, b * 8 : b * 8 + 8]
                if cond(is_loop_begin(j)):
                    acc[:] = part
                else:
                    acc[:] = acc * 0.5 + part
                if cond(is_loop_end(j)):
                    pypto.assemble(acc, [0, b * 8], out)

    x, out = torch.randn(blocks * 4, 16), torch.empty(4, 16)
    run(form, body, x, out, dynamic=[0])
    assert_close(out, sum(part * 0.5**k for k, part in enumerate(reversed(x.split(4)))))


@every_form
def test_moving_a_declaration_makes_state_unwritten_again(form):
    def body(x, out):
        acc = pypto.tensor([1, 8], DT_FP32)
        for i in loop(3):
            acc[:] = pypto.tensor([1, 8], DT_FP32)
            for _ in loop(2):
                acc[:] = acc + x[i : i + 1]  # openpto: ignore[read-before-write]
            out[i:, :] = acc

    x, out = torch.randn(3, 8), torch.empty(3, 8)
    run(form, body, x, out)
    assert_close(out, 2 * x)


@every_form
def test_state_seeded_from_a_view_leaves_its_source_alone(form):
    def add_to(state, step):
        state[:] = state + step

    def body(init, steps, out):
        for b in loop(2):
            state = init[b, 1]
            for j in loop(3):
                add_to(state, steps[j])
            out[b] = state

    init, steps, out = torch.randn(2, 2, 4, 8), torch.randn(3, 4, 8), torch.empty(2, 4, 8)
    before = init.clone()
    run(form, body, init, steps, out)
    assert_close(out, init[:, 1] + steps.sum(0))
    assert torch.equal(init, before)


@every_form
def test_a_handle_picked_at_compile_time_updates_the_original(form):
    def body(x, out):
        a, b = pypto.zeros(1, 8), pypto.ones(1, 8)
        for i in loop(3):
            for h in range(2):
                state = a if h == 0 else b
                state[:] = state + x[i : i + 1] * (h + 1.0)
        out[:] = pypto.concat([a, b], 0)

    x, out = torch.randn(3, 8), torch.empty(2, 8)
    run(form, body, x, out)
    assert_close(out, torch.stack([x.sum(0), 1 + 2 * x.sum(0)]))


@every_form
def test_pages_are_gathered_into_a_local(form):
    def body(cache, table, lengths, out):
        for b in loop(2):
            pages = pypto.tensor([16, 8], DT_FP32)
            for j in loop(4):  # one more than the table has
                pages[j * 4 :, :] = view(cache, [4, 8], [table[b, j].max(0) * 4, 0])
            live = view(pages, [16, 8], [0, 0], valid_shape=[lengths[b], 8])
            out[b:, :] = pypto.sum(live, 0, True)

    cache, out = torch.randn(20, 8), torch.empty(2, 8)
    run(form, body, cache, ints([3, 1, -1], [4, 0, 2]), ints(6, 12), out)
    rows = [[12, 13, 14, 15, 4, 5], [16, 17, 18, 19, 0, 1, 2, 3, 8, 9, 10, 11]]
    assert_close(out, torch.stack([cache[r].sum(0) for r in rows]))


@every_form
@pytest.mark.parametrize("live", [0, 5])
def test_narrowing_masks_scores_and_the_rows_that_they_meet(form, live):
    def body(scores, v, length, out):
        narrow = view(scores + 0.0, scores.shape, [0, 0], valid_shape=[4, length[0]])
        p = pypto.exp(narrow - pypto.amax(narrow, -1, True))
        out[:] = pypto.matmul(p, v, DT_FP32)

    scores, v, out = torch.randn(4, 8), torch.randn(8, 6), torch.empty(4, 6)
    v[live:] = torch.nan
    run(form, body, scores, v, ints(live), out)
    kept = scores[:, :live]
    assert_close(out, (kept - kept.amax(-1, True)).exp() @ v[:live] if live else torch.zeros(4, 6))


@every_form
def test_a_huge_shape_with_a_small_valid_shape(form):
    def body(x, lengths, out):
        for r in loop(2):
            scratch = pypto.tensor([4, 131072], DT_FP32)
            scratch[1:, :] = view(x, [1, 131072], [r, 0], valid_shape=[1, lengths[r]])
            row = view(scratch, [1, 131072], [1, 0], valid_shape=[1, lengths[r]])
            out[r:, :] = pypto.topk(row, 3)[0]

    x, out = torch.randn(2, 40), torch.empty(2, 3)
    run(form, body, x, ints(40, 7), out)
    assert_close(out, torch.stack([x[0].topk(3).values, x[1, :7].topk(3).values]))


@every_form
def test_joining_at_a_run_time_offset(form):
    def body(x, length, out):
        n, joined = length[0], pypto.tensor([1, 8], DT_FP32)
        pypto.assemble(view(x, [1, 8], [0, 0], valid_shape=[1, n]), [0, 0], joined)
        pypto.assemble(pypto.full([1, 8], -9.0, DT_FP32, valid_shape=[1, 8 - n]), [0, n], joined)
        out[:] = joined

    x, out = torch.randn(1, 8), torch.empty(1, 8)
    run(form, body, x, ints(3), out)
    assert_close(out, torch.cat([x[:, :3], torch.full((1, 5), -9.0)], 1))


@every_form
@pytest.mark.parametrize("dynamic", [(), (0, 3)])
@pytest.mark.parametrize("same_memory", [True, False])
def test_cache_updates_accumulate(form, same_memory, dynamic):
    def body(cache, index, rows, out):
        flat = pypto.reshape(cache, [cache.shape[0] * 4, 8], inplace=True)
        for i in loop(2):
            out.move(
                pypto.scatter_update(flat, -2, index[i * 2 : i * 2 + 2], rows[i * 2 : i * 2 + 2])
            )

    cache, rows = torch.randn(3, 4, 1, 8), torch.randn(4, 8)
    wanted = cache.view(12, 8).index_copy(0, torch.tensor([7, 0, 11]), rows[[0, 2, 3]])
    out = cache if same_memory else cache.clone()
    run(form, body, cache, ints([7], [-1], [0], [11]), rows, out, dynamic=dynamic)
    assert torch.equal(out.view(12, 8), wanted)


@every_form
def test_a_cache_update_reaches_through_a_whole_view(form):
    def body(cache, index, rows, out):
        for i in loop(2):
            whole, result = view(cache, cache.shape, [0, 0]), pypto.tensor([6, 8], DT_FP32)
            result.move(pypto.scatter_update(whole, -2, index[i : i + 1], rows[i : i + 1]))
            pypto.assemble(result, [0, 0], out)

    cache, rows, out = torch.randn(6, 8), torch.randn(2, 8), torch.zeros(6, 8)
    wanted = cache.index_copy(0, torch.tensor([4, 1]), rows)
    run(form, body, cache, ints([4], [1]), rows, out)
    assert torch.equal(cache, wanted) and torch.equal(out, wanted)


@every_form
def test_in_place_operations_change_the_callers_tensors(form):
    def body(put, added, index, rows):
        for i in loop(3):
            pypto.index_put_(put, (index[i : i + 1],), rows[i : i + 1])
            pypto.index_add_(added, 0, index[i : i + 1], rows[i : i + 1])

    put, added, rows = torch.zeros(4, 8), torch.zeros(4, 8), torch.randn(3, 8)
    run(form, body, put, added, ints(2, 0, 2), rows)
    zero = torch.zeros(8)
    assert_close(put, torch.stack([rows[1], zero, rows[2], zero]))
    assert_close(added, torch.stack([rows[1], zero, rows[0] + rows[2], zero]))


@every_form
def test_a_view_is_a_mere_base_for_a_paged_gather(form):
    def body(kv, index, table, out):
        base = view(kv, [4, 8], [0, 0], valid_shape=[2, 4])
        for _ in loop(2):
            rows = pypto.experimental.gather_in_ub(base, index, table, 4, -2)
            out[:] = pypto.reshape(rows, [1, 24])  # openpto: ignore[padding-read]

    kv, out = torch.randn(16, 4), torch.empty(1, 24)
    run(form, body, kv, ints([1, 6, 4]), ints([3, 2]), out)
    assert_close(out.view(3, 8), torch.nn.functional.pad(kv[[13, 10, 8]], (0, 4)))


@every_form
@pytest.mark.parametrize("claimed", [2, 6, 100])
def test_storage_bounds_a_flattened_alias(form, claimed):
    def body(x, out):
        source, target = (pypto.reshape(t, [claimed, 8], inplace=True) for t in (x, out))
        for r in loop(6):  # the last tile overhangs the storage
            pypto.assemble(view(source, [2, 8], [r, 0], valid_shape=[2, 8]) + 1.0, [r, 0], target)

    x, memory = torch.randn(2, 3, 8), torch.zeros(3, 3, 8)
    run(form, body, x, memory[:2], dynamic=[0, 1])
    assert_close(memory, torch.cat([x + 1, torch.zeros(1, 3, 8)]))


@every_form
def test_a_one_trip_loop_only_separates(form):
    def body(x, scale, out):
        v = scale * 2.0
        for i in loop(3):
            for _ in loop(1):
                v = pypto.reshape(v, [1, 8], inplace=True)
                row = x[i : i + 1]
            out[i:, :] = row * v

    x, scale, out = torch.randn(3, 8), torch.randn(8), torch.empty(3, 8)
    run(form, body, x, scale, out)
    assert_close(out, x * scale * 2)


@every_form
def test_an_alias_is_moved_into_a_holder_in_a_one_trip_loop(form):
    def body(x, out):
        flat = pypto.tensor([x.shape[0] * 3, 8], DT_FP32)
        for _ in loop(1):
            flat[:] = pypto.reshape(x, [x.shape[0] * 3, 8], inplace=True)
        for r in loop(x.shape[0] * 3):
            out[r:, :] = flat[r : r + 1] * 2.0

    x, out = torch.randn(2, 3, 8), torch.empty(6, 8)
    run(form, body, x, out, dynamic=[0])
    assert_close(out, x.view(6, 8) * 2)


@every_form
@pytest.mark.parametrize("n", [3, 9])
def test_a_loop_serves_as_an_if(form, n):
    def body(length, out):
        value = pypto.zeros(4)
        for _ in loop(length[0] < 8):
            value[:] = value + 1.0
        for _ in loop(0, submit_before_loop=True):
            pass
        out[:] = value

    out = torch.empty(4)
    run(form, body, ints(n), out)
    assert out.tolist() == [float(n < 8)] * 4


@pytest.mark.parametrize("flags", [(0, 0, 0), (0, 1, 0)])
def test_a_run_time_flag(flags):
    def body(flags, out):
        seen = pypto.SymbolicScalar(0)
        for i in loop(3):
            if flags[i] > 0:
                seen = pypto.SymbolicScalar("seen") + 1
        if seen > 0:
            out[:] = pypto.ones(2)

    out = torch.zeros(2)
    run("jit", body, ints(*flags), out)
    assert out.tolist() == [float(any(flags))] * 2


@every_form
def test_a_compile_time_flag_in_symbolic_dress(form):
    def body(out):
        if pypto.symbolic_scalar(False):
            raise AssertionError
        if cond(True):
            out[:] = pypto.ones(2)
        else:
            raise AssertionError

    out = torch.zeros(2)
    run(form, body, out)
    assert out.tolist() == [1, 1]


@every_form
def test_scratch_lives_between_loop_nests(form):
    def body(x, out):
        n = x.shape[0]
        scratch = pypto.tensor([n, 8], DT_FP32)
        for i in loop(pypto.ceildiv(n, 4)):
            scratch[i * 4 :, :] = x[i * 4 : i * 4 + 4] * 2.0
        for i in loop(n):
            out[i:, :] = scratch[n - 1 - i : n - i]
            pypto.atomic_add(out[i : i + 1], [i, 0], out)

    x, out = torch.randn(7, 8), torch.empty(7, 8)
    run(form, body, x, out, dynamic=[0, 1])
    assert_close(out, 4 * x.flip(0))


@every_form
def test_a_placeholder_is_rebound(form):
    def body(x, out):
        t = pypto.tensor([x.shape[0] * 2**30, 8], DT_FP32)
        for i in loop(x.shape[0]):
            t = x[i : i + 1] * 2.0
        out[:] = t

    x, out = torch.randn(3, 8), torch.empty(1, 8)
    run(form, body, x, out, dynamic=[0])
    assert_close(out, 2 * x[-1:])


@every_form
def test_the_last_valid_row(form):
    def body(x, out):
        for i in loop(pypto.ceildiv(x.shape[0], 4)):
            g = pypto.cumsum(x[i * 4 : i * 4 + 4], 0)
            n = g.valid_shape[0]
            last = g[n - 1 : n, :]
            if cond(is_loop_end(i)):
                g = pypto.fillpad(g)
            out[i * 4 :, :] = g + last

    x, out = torch.randn(6, 8), torch.empty(8, 8)
    run(form, body, x, out, dynamic=[0])
    sums = [x[:4].cumsum(0), torch.cat([x[4:].cumsum(0), torch.zeros(2, 8)])]
    assert_close(out, torch.cat([sums[0] + x[:4].sum(0), sums[1] + x[4:].sum(0)]))


@every_form
def test_a_tail_that_lost_its_valid_shape_is_clipped(form):
    def body(x, out):
        for r in loop(0, x.shape[0], 4):
            out[r : r + 4, 1] = x[r : r + 4] + 1.0

    x, memory = torch.randn(6, 8), torch.zeros(9, 2, 8)
    run(form, body, x, memory[:6], dynamic=[0, 1])
    assert_close(memory[:6, 1], x + 1)
    assert not memory[6:].any() and not memory[:, 0].any()


@every_form
def test_a_parallel_loop_has_private_state(form):
    def body(x, out):
        acc = pypto.tensor([1, 8], DT_FP32)
        for i in loop(x.shape[0], parallel=True):
            acc = pypto.zeros(1, 8)
            for _ in loop(i + 1):
                acc[:] = acc + x[i : i + 1]
            out[i:, :] = acc

    x, out = torch.randn(9, 8), torch.empty(9, 8)
    run(form, body, x, out, dynamic=[0])
    assert_close(out, x * torch.arange(1, 10)[:, None])


@every_form
def test_heavy_compile_time_python(form):
    def scaled(**named):
        return {name: tensor * 2.0 for name, tensor in named.items()}

    def body(x, out):
        for i, k in pypto.loop_unroll(x.shape[0], unroll_list=[4, 2]):
            total = None

            def add(tile):
                nonlocal total
                total = tile if total is None else total + tile

            tiles = scaled(**{f"t{n}": x[i : i + k] + float(n) for n in range(3)})
            for tile in tiles.values():
                add(tile)
            del tiles
            if k > 1:
                total = pypto.concat([total] * 4, 0)[k : 2 * k]
            out[i:, :] = total

    x, out = torch.randn(7, 8), torch.empty(7, 8)
    run(form, body, x, out, dynamic=[0, 1])
    assert_close(out, 6 * x + 6)
