"""One decode step: write new rows into a paged KV cache, then attend over the cache."""

import time

import torch
import torch.nn.functional as F

import pypto

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 128
GROUP, WIDTH = HEADS // KV_HEADS, KV_HEADS * DIM
BF16, FP32, INT32, DYNAMIC = pypto.DT_BF16, pypto.DT_FP32, pypto.DT_INT32, pypto.DYNAMIC


@pypto.frontend.jit
def append(
    rows: pypto.Tensor([DYNAMIC, WIDTH], BF16),
    slots: pypto.Tensor([DYNAMIC, 1], pypto.DT_INT64),
    cache: pypto.Tensor([DYNAMIC, WIDTH], BF16),
):
    pypto.set_vec_tile_shapes(16, WIDTH)
    for i in pypto.loop(0, rows.shape[0], 16, name="LOOP_TOKENS", idx_name="i"):
        cache.move(pypto.scatter_update(cache, -2, slots[i : i + 16], rows[i : i + 16]))


@pypto.frontend.jit
def attend(
    q: pypto.Tensor([DYNAMIC, KV_HEADS, GROUP, DIM], BF16),
    k_cache: pypto.Tensor([DYNAMIC, WIDTH], BF16),
    v_cache: pypto.Tensor([DYNAMIC, WIDTH], BF16),
    page_table: pypto.Tensor([DYNAMIC, DYNAMIC], INT32),
    lengths: pypto.Tensor([DYNAMIC], INT32),
    out: pypto.Tensor([DYNAMIC, KV_HEADS, GROUP, DIM], BF16),
):
    pypto.set_cube_tile_shapes([16, 16], [128, 128], [128, 128])
    pypto.set_vec_tile_shapes(1, 1, GROUP, DIM)
    for b in pypto.loop(q.shape[0], name="LOOP_BATCH", idx_name="b"):
        for h in pypto.loop(KV_HEADS, name="LOOP_HEADS", idx_name="h"):
            peak = pypto.full([GROUP, 1], float("-inf"), FP32)
            total, acc = pypto.zeros(GROUP, 1), pypto.zeros(GROUP, DIM)
            for j in pypto.loop(pypto.ceildiv(lengths[b], PAGE), name="LOOP_PAGES", idx_name="j"):
                at = [page_table[b, j] * PAGE, h * DIM]
                live = [(lengths[b] - j * PAGE).min(PAGE), DIM]
                k = pypto.view(k_cache, [PAGE, DIM], at, valid_shape=live)
                v = pypto.view(v_cache, [PAGE, DIM], at, valid_shape=live)
                scores = pypto.matmul(q[b, h], k, FP32, b_trans=True) * DIM**-0.5
                new_peak = pypto.maximum(peak, pypto.amax(scores, -1, True))
                p, decay = pypto.exp(scores - new_peak), pypto.exp(peak - new_peak)
                total[:] = total * decay + pypto.sum(p, -1, True)
                acc[:] = acc * decay + pypto.matmul(pypto.cast(p, BF16), v, FP32)
                peak[:] = new_peak
            out[b, h] = pypto.cast(acc / total, BF16)


def pypto_step(q, k, v, slots, page_table, lengths, k_cache, v_cache):
    append(k, slots, k_cache)
    append(v, slots, v_cache)
    out = torch.empty_like(q)
    attend(q, k_cache, v_cache, page_table, lengths, out)
    return out


def torch_step(q, k, v, slots, page_table, lengths, k_cache, v_cache):
    k_cache[slots[:, 0]], v_cache[slots[:, 0]] = k, v

    def history(cache, pages, length):
        rows = cache.view(-1, PAGE, KV_HEADS, DIM).index_select(0, pages[: -(-length // PAGE)])
        return rows.flatten(0, 1)[None, :length].float().transpose(1, 2)

    out = torch.empty_like(q)
    for b, (pages, length) in enumerate(zip(page_table, lengths.tolist())):
        keys, values = history(k_cache, pages, length), history(v_cache, pages, length)
        out[b] = F.scaled_dot_product_attention(q[b, None].float(), keys, values)[0]
    return out


def milliseconds(step, *arguments):
    start = time.perf_counter()
    step(*arguments)
    return (time.perf_counter() - start) * 1e3


def main():
    torch.manual_seed(0)
    lengths = torch.tensor([1024, 129, 790, 515, 1, 1000, 300, 901], dtype=torch.int32)
    batch, pages = len(lengths), 1024 // PAGE
    page_table = torch.randperm(batch * pages, dtype=torch.int32).view(batch, pages)
    last = lengths.long()[:, None] - 1
    slots = page_table.gather(1, last // PAGE) * PAGE + last % PAGE
    q = torch.randn(batch, KV_HEADS, GROUP, DIM).bfloat16()
    k, v = torch.randn(2, batch, WIDTH).bfloat16()
    caches = torch.randn(2, batch * pages * PAGE, WIDTH).bfloat16()
    torch_caches = caches.clone()
    step = q, k, v, slots, page_table, lengths

    print(f"Decoding {batch} sequences of up to {lengths.max()} tokens, {HEADS} heads of {DIM}")
    print(f"first call  {milliseconds(pypto_step, *step, *caches):8.1f} ms, with compilation")
    got, want = pypto_step(*step, *caches), torch_step(*step, *torch_caches)
    torch.testing.assert_close(got, want, rtol=1e-2, atol=5e-3)
    assert torch.equal(caches, torch_caches)
    for name, run in [("OpenPTO", pypto_step), ("PyTorch", torch_step)]:
        print(f"{name:11} {min(milliseconds(run, *step, *caches) for _ in range(10)):8.1f} ms")
    print("The output and both caches agree with PyTorch.")


if __name__ == "__main__":
    main()
