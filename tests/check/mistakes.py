"""Kernels with one mistake each. The comment on its line names the finding; `?` is a warning."""

# ruff: noqa: F841, SIM108, SIM113
import torch

import pypto
from pypto import DT_FP32, cond, is_loop_begin, is_loop_end, loop, view

CORPUS = []
EVERY = ("jit", "recording")


def planted(*arguments, forms=EVERY):
    """An argument is a tensor, or the shape of one that holds positive numbers."""

    def register(body):
        CORPUS.extend((body, form, arguments) for form in forms)
        return body

    return register


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


# Reads of what was never written


@planted((8, 4), (2, 4))
def accumulator_is_not_initialised(x, out):
    acc = pypto.tensor([2, 4], DT_FP32)
    for i in loop(4):
        acc[:] = acc + x[i * 2 : i * 2 + 2]  # read-before-write
    out[:] = acc


@planted((8, 4), (2, 4))
def accumulator_is_set_in_the_last_iteration(x, out):
    acc = pypto.tensor([2, 4], DT_FP32)
    for i in loop(4):
        if cond(is_loop_end(i)):
            acc[:] = x[i * 2 : i * 2 + 2]
        else:
            acc[:] = acc + x[i * 2 : i * 2 + 2]  # read-before-write
        pypto.atomic_add(acc, [0, 0], out)


@planted((8, 4), (8, 4))
def local_is_half_filled(x, out):
    staged = pypto.tensor([8, 4], DT_FP32)
    staged[0:, :] = x[0:4]
    doubled = staged * 2.0  # read-before-write
    out[:] = doubled


@planted((8, 4), ints(2, 0), (2, 4))
def empty_sequence_leaves_the_state_unset(x, lengths, out):
    for b in loop(2):
        acc = pypto.tensor([1, 4], DT_FP32)
        for j in loop(lengths[b]):
            acc[:] = x[j : j + 1]
        out[b:, :] = pypto.exp(acc)  # read-before-write


@planted((4, 4), (4, 4))
def atomic_add_into_a_fresh_local(x, out):
    total = pypto.tensor([4, 4], DT_FP32)
    pypto.atomic_add(x, [0, 0], total)  # read-before-write
    out[:] = total


@planted((16, 4), ints(6), (1, 4))
def pages_are_not_masked(cache, length, out):
    pages = pypto.tensor([16, 4], DT_FP32)
    for j in loop(pypto.ceildiv(length[0], 4)):
        pages[j * 4 :, :] = cache[j * 4 : j * 4 + 4]
    live = view(pages, [16, 4], [0, 0])  # read-before-write
    out[:] = pypto.sum(live, 0, True)


@planted((4, 4), (4, 4))
def unwritten_local_meets_a_matmul(x, out):
    weights = pypto.tensor([4, 4], DT_FP32)
    weights[0:, :] = x[0:3]
    product = pypto.matmul(x, weights, DT_FP32)  # read-before-write
    out[:] = product + 1.0


@planted((4, 4), (4, 4))
def unwritten_count_decides_a_loop(x, out):
    counts = pypto.tensor([2], pypto.DT_INT32)
    counts[0] = 1
    out[:] = x
    for _ in loop(counts[1]):  # read-before-write
        out[:] = out + x


@planted((4, 4), (4, 4))
def unwritten_local_is_read_to_no_effect(x, out):
    blank = pypto.tensor([4, 4], DT_FP32)
    out[:] = pypto.where(x > 0.0, x, blank)  # read-before-write?


# Padding


@planted((6, 4), (32,))
def reshape_of_a_tail(x, out):
    tail = view(x, [8, 4], [0, 0])
    flat = pypto.reshape(tail, [32])  # padding-read
    out[:] = flat + 1.0


@planted((6, 4), (1, 4))
def maximum_over_a_reshaped_tail(x, out):
    tail = view(-x, [8, 4], [0, 0])
    same = pypto.reshape(tail, [2, 4, 4])  # padding-read
    out[:] = pypto.amax(pypto.amax(same, 0), 0, True)


@planted((3, 4), (8, 4))
def concat_of_tails(x, out):
    piece = view(x, [4, 4], [0, 0])
    both = pypto.concat([piece, piece], 0)  # padding-read
    out[:] = both


@planted((3, 4), (4, 4))
def fuller_first_operand(x, out):
    tail = view(x, [4, 4], [0, 0])
    shifted = pypto.ones(4, 4) + tail  # padding-read
    out[:] = shifted


@planted((3, 4), (4, 4))
def view_widens_a_result(x, out):
    result = pypto.exp(view(x, [4, 4], [0, 0]))
    wide = view(result, [4, 4], [0, 0], valid_shape=[4, 4])  # padding-read
    out[:] = wide


@planted((3, 4), (4, 4))
def view_widens_a_variable(x, out):
    state = pypto.tensor([4, 4], DT_FP32)
    for _ in loop(2):
        state[:] = view(x, [4, 4], [0, 0])
    wide = view(state, [4, 4], [0, 0], valid_shape=[4, 4])  # padding-read
    out[:] = wide


@planted((3, 1), (4, 8))
def expand_clone_of_a_tail(x, out):
    column = view(x, [4, 1], [0, 0])
    spread = pypto.expand_clone(column, [4, 8])  # padding-read
    out[:] = spread


@planted((2, 8), (5, 4), (2, 4))
def right_operand_has_a_shorter_k(p, v, out):
    rows = view(v, [8, 4], [0, 0])
    product = pypto.matmul(p, rows, DT_FP32)  # padding-read
    out[:] = product


@planted((8, 4), ints([0, 1, 2, 3]), (2, 4))
def scatter_update_with_a_fuller_index(cache, index, x):
    pypto.scatter_update(cache, -2, index, view(x, [4, 4], [0, 0]))  # padding-read


# Outputs


@planted((4, 4), (4, 4))
def output_name_is_rebound(x, out):
    out = x + 1.0  # output-not-written


@planted((4, 4), (4, 4))
def result_is_never_stored(x, out):  # output-not-written
    result = x + 1.0


@planted((4, 4), (4, 4), (4, 4))
def second_output_is_rebound(x, out, other):
    out[:] = x
    other = pypto.exp(x)  # output-not-written


@planted((4, 4), ints(0), (4, 4))
def only_loop_is_empty(x, length, out):
    for i in loop(length[0]):
        out[i:, :] = x[i : i + 1]  # output-not-written


@planted((8, 4), ints(3, 0, 2), (3, 4))
def one_sequence_is_empty(x, lengths, out):
    for b in loop(3):
        acc = pypto.tensor([1, 4], DT_FP32)
        for j in loop(lengths[b]):
            if cond(is_loop_begin(j)):
                acc[:] = x[j : j + 1]
            else:
                acc[:] = acc + x[j : j + 1]
            if cond(is_loop_end(j)):
                out[b:, :] = acc  # output-partly-written


@planted((10, 4), (10, 4))
def tile_count_is_rounded_down(x, out):
    for i in loop(x.shape[0] // 4):
        out[i * 4 :, :] = x[i * 4 : i * 4 + 4] * 2.0  # output-partly-written


@planted((8, 4), (10, 4))
def output_has_spare_rows(x, out):
    for i in loop(x.shape[0] // 4):
        out[i * 4 :, :] = x[i * 4 : i * 4 + 4]  # output-partly-written?


@planted((8, 4), (8, 4))
def every_tile_goes_to_the_same_place(x, out):
    for i in loop(2):
        out[0:, :] = x[i * 4 : i * 4 + 4]  # output-partly-written?


# Bounds


@planted((6, 4), (8, 4))
def valid_shape_reaches_past_the_source(x, out):
    for i in loop(2):
        tile = view(x, [4, 4], [i * 4, 0], valid_shape=[4, 4])  # view-out-of-bounds
        out[i * 4 :, :] = tile


@planted((8, 4), (8, 4))
def previous_row_of_the_first(x, out):
    for i in loop(8):
        before = view(x, [1, 4], [i - 1, 0])  # view-out-of-bounds
        out[i:, :] = x[i : i + 1] - before


@planted((16, 4), ints(1, -1), (8, 4))
def unused_page_is_followed(cache, table, out):
    for j in loop(2):
        page = view(cache, [4, 4], [table[j] * 4, 0])  # view-out-of-bounds
        out[j * 4 :, :] = page


@planted((4, 4), (4, 4))
def view_past_a_result(x, out):
    result = x * 2.0
    shifted = view(result, [4, 4], [0, 1], valid_shape=[4, 4])  # view-out-of-bounds
    out[:] = shifted


@planted((8, 4), (8, 4))
def loop_has_a_tile_too_many(x, out):
    for i in loop(3):
        tile = x[i * 4 : i * 4 + 4]  # view-out-of-bounds?
        out[i * 4 :, :] = tile


@planted((8, 4), (8, 4))
def store_is_shifted_by_one(x, out):
    out[:] = x
    pypto.assemble(out * 2.0, [1, 0], out)  # store-out-of-bounds


@planted((8, 4), (4, 4))
def output_is_too_small(x, out):
    for i in loop(2):
        out[i * 4 :, :] = x[i * 4 : i * 4 + 4]  # store-out-of-bounds


@planted((4, 4), (4, 4))
def store_at_a_negative_offset(x, out):
    for i in loop(5):
        pypto.assemble(pypto.ones(1, 4) * x[0:1], [i - 1, 0], out)  # store-out-of-bounds


@planted((8, 4), (8, 4))
def local_is_too_small(x, out):
    staged = pypto.tensor([6, 4], DT_FP32)
    staged[0:, :] = x  # store-out-of-bounds
    out[:] = pypto.pad(staged, [0, 0, 0, 2])


@planted((6, 4), (6, 4))
def filled_tail_is_stored_whole(x, out):
    for row in loop(0, 6, 4):
        out[row:, :] = pypto.fillpad(x[row : row + 4]) + 1.0  # store-out-of-bounds


@planted((3, 4), (3, 4))
def padded_tile_is_stored_whole(x, out):
    out[0:, :] = pypto.pad(x, [0, 0, 0, 1])  # store-out-of-bounds


@planted((6, 4))
def constant_tile_overhangs(out):
    for row in loop(0, 6, 4):
        out[row:, :] = pypto.zeros(4, 4)  # store-out-of-bounds?


@planted((6, 4), (6, 4))
def filled_tail_overhangs_a_local(x, out):
    staged = pypto.tensor([6, 4], DT_FP32)
    for row in loop(0, 6, 4):
        staged[row:, :] = pypto.fillpad(x[row : row + 4])  # store-out-of-bounds?
    out[:] = staged


@planted((6, 4), (6, 2, 2))
def only_padding_overhangs(x, out):
    for row in loop(0, 6, 4):
        out[row:, :, :] = pypto.reshape(x[row : row + 4], [4, 2, 2]) + 1.0  # store-out-of-bounds?


@planted((8, 4), ints(0, 4), (2, 4))
def next_start_of_the_last_sequence(x, starts, out):
    for b in loop(2):
        end = starts[b + 1]  # index-out-of-bounds
        out[b:, :] = x[end : end + 1]


@planted((2, 4), ints([0, 4], [1, 2]), (2, 2))
def gather_past_the_end(x, index, out):
    picked = pypto.gather(x, 1, index)  # index-out-of-bounds
    out[:] = picked


@planted((4, 4), ints(3, -1), (2, 4))
def index_select_does_not_wrap(x, index, out):
    rows = pypto.index_select(x, 0, index)  # index-out-of-bounds
    out[:] = rows


@planted((8, 4), ints([2, 8]), (2, 4))
def slot_past_the_cache(cache, index, rows):
    pypto.scatter_update(cache, -2, index, rows)  # index-out-of-bounds


@planted((2, 4), ints([0], [9]), (2, 4))
def scatter_past_the_end(x, index, out):
    out[:] = pypto.scatter(x, 1, index, 1.0)  # index-out-of-bounds


# Races


@planted((8, 4), (5, 4))
def parallel_stores_overlap(x, out):
    for i in loop(4, parallel=True):
        out[i:, :] = x[i * 2 : i * 2 + 2]  # race


@planted((4, 4), (1, 4))
def parallel_sum_into_an_output(x, out):
    for i in loop(4, parallel=True):
        out[:] = out + x[i : i + 1]  # race


@planted((4, 4), (1, 4))
def parallel_loop_carries_state(x, out):
    acc = pypto.zeros(1, 4)
    for i in loop(4, parallel=True):
        acc[:] = acc + x[i : i + 1]  # race
    out[:] = acc


@planted((4, 4), (1, 4), forms=["jit"])
def parallel_loop_carries_a_name(x, out):
    acc = pypto.zeros(1, 4)
    for i in loop(4, parallel=True):
        acc = acc + x[i : i + 1]  # race
    out[:] = acc


@planted((4, 4), (4, 4), forms=["jit"])
def parallel_loop_carries_an_offset(x, out):
    row = 0
    for i in loop(4, parallel=True):
        out[row:, :] = x[i : i + 1]  # race
        row = row + 1


@planted((5, 4))
def parallel_recurrence(x):
    for i in loop(1, 5, parallel=True):
        before = x[i - 1 : i]  # race
        x[i:, :] = before * 2.0


@planted((5, 4))
def parallel_shift_in_place(x):
    for i in loop(4, parallel=True):
        after = x[i + 1 : i + 2]
        x[i:, :] = after  # race


@planted((4, 4), ints(1, 2, 1), (3, 4))
def parallel_scatter_collides(table, index, rows):
    for i in loop(3, parallel=True):
        pypto.index_put_(table, (index[i : i + 1],), rows[i : i + 1])  # race


# Assignments that the recording form does not carry


@planted((4, 4), (1, 4), forms=["recording"])
def sum_by_rebinding(x, out):
    acc = pypto.zeros(1, 4)
    for i in loop(4):
        acc = acc + x[i : i + 1]  # not-carried
    out[:] = acc


@planted((5, 4), (1, 4), forms=["recording"])
def sum_by_augmented_assignment(x, out):
    acc = pypto.zeros(1, 4)
    for i, k in pypto.loop_unroll(5, unroll_list=[2]):
        acc += pypto.sum(x[i : i + k], 0, True)  # not-carried
    out[:] = acc


@planted((4, 4), (4, 4), forms=["recording"])
def offset_is_counted_in_python(x, out):
    row = 0
    for i in loop(4):
        out[i:, :] = x[row : row + 1]
        row += 1  # not-carried


@planted((4, 4), (1, 4), forms=["recording"])
def running_maximum_under_a_condition(x, out):
    peak = pypto.zeros(1, 4)
    for i in loop(4):
        if cond(is_loop_begin(i)):
            peak = x[i : i + 1]
        else:
            peak = pypto.maximum(peak, x[i : i + 1])  # not-carried
        out[:] = peak


# Stores into views


@planted((4, 4), (4, 4))
def move_into_a_view(x, out):
    target = view(out, [4, 4], [0, 0])
    target[:] = x + 1.0  # store-to-view


@planted((4, 4), (4, 4))
def assemble_into_a_view(x, out):
    for i in loop(2):
        half = out[i * 2 : i * 2 + 2]
        pypto.assemble(x[i * 2 : i * 2 + 2], [0, 0], half)  # store-to-view


@planted((4, 4), (2, 4, 4))
def chained_subscripts(x, out):
    for b in loop(2):
        out[b][0:, :] = x  # store-to-view


@planted((4, 4), (1, 4))
def sum_into_a_view(x, out):
    total = out[0:1]
    for i in loop(4):
        total[:] = total + x[i : i + 1]  # store-to-view


@planted((8, 4), ints([0, 1]), (2, 4))
def scatter_update_of_part_of_a_cache(cache, index, rows):
    pypto.scatter_update(cache[4:8], -2, index, rows)  # store-to-view


# Keywords


@planted((4, 4), (4, 4))
def misspelt_parallel(x, out):
    for i in loop(4, paralel=True):  # unknown-loop-keyword?
        out[i:, :] = x[i : i + 1]


@planted((4, 4), (4, 4))
def misspelt_unroll_list(x, out):
    for i, k in pypto.loop_unroll(4, unroll_List=[2]):  # unknown-loop-keyword?
        out[i:, :] = x[i : i + k]


# NaN


@planted((4, 4), (4, 4))
def logarithm_of_a_negative(x, out):
    centred = x - 5.0
    logs = pypto.log(centred)  # nan
    out[:] = logs * 2.0


@planted((4, 4), (4, 4))
def softmax_without_the_maximum(x, out):
    weights = pypto.exp(x * 1e4)
    shares = weights / pypto.sum(weights, -1, True)  # nan
    out[:] = shares


@planted((4, 4), (4, 4))
def row_is_masked_whole(x, out):
    masked = pypto.where(x < 0.0, x, float("-inf"))
    gaps = masked - pypto.amax(masked, -1, True)  # nan
    out[:] = pypto.exp(gaps)


@planted((4, 4), torch.zeros(4, 4, dtype=torch.int8))
def zero_row_is_quantised(x, out):
    zeros = x * 0.0
    scaled = zeros / pypto.amax(zeros, -1, True)  # nan
    out[:] = pypto.cast(scaled, pypto.DT_INT8)


@planted((4, 4), (4, 4))
def infinity_meets_zero_in_a_matmul(x, out):
    product = pypto.matmul(pypto.zeros(4, 4), x / 0.0, DT_FP32)  # nan
    out[:] = product
