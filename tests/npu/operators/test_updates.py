"""The scatter-like operators against loops of slices, and the casts of formats."""

import pytest
import torch
from npu.operators import checks
from npu.operators.checks import call, close, draw, spread
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_npu


def updated(data, places, updates, axis):
    data = data.double()
    for (batch, start), update in zip(places, updates.double()):
        data[batch : batch + 1].narrow(axis, start, updates.shape[axis]).copy_(update)
    return data


@pytest.mark.parametrize(
    ("axis", "dtype"), [(-2, torch.bfloat16), (1, torch.float8_e5m2), (3, torch.int8)]
)
def test_scatter_update(axis, dtype):
    data = spread((draw(3, 4, 5, 6) * 9).to(dtype))
    updates = (draw(3, 4, 5, 6) * 9).to(dtype).narrow(axis, 1, 2)
    for indices in torch.tensor([2, 0, 1]), torch.tensor([[2, 1], [2, 2]]).int(), torch.arange(0):
        places = indices.tolist() if indices.dim() == 2 else enumerate(indices.tolist())
        wanted = updated(data, places, some := updates[: len(indices)], axis)
        ours, *others = checks.to("npu", (data, indices, some, axis))
        close(torch_npu.scatter_update(ours, *others), wanted, dtype, slack=0)
        close(ours, data, dtype, slack=0)
        assert torch_npu.scatter_update_(ours, *others) is ours
        close(ours, wanted, dtype, slack=0)


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("indices", [[-2, 1], [[0, 3], [1, -4]]])
def test_scatters_count_from_the_end_and_have_gradients(indices, has_gradients):
    def scatters(data, updates):
        data = torch_npu.scatter_update(data, torch.tensor(indices).npu(), updates, -2)
        return torch_npu.npu_scatter_nd_update_(data, torch.tensor([[-1, 0]]).npu(), data[0, 1] * 2)

    tensors = [draw(2, 3, n, 4).requires_grad_(has_gradients) for n in (5, 2)]
    ours, exact = checks.to("npu", tensors), checks.wide(tensors)
    wanted = exact[0].clone()
    wanted[0, :, 3:], wanted[1, :, 1:3] = exact[1]
    wanted[1, 0] = wanted[0, 1] * 2
    close(result := scatters(*ours), wanted, torch.float32)
    if has_gradients:
        for got, gradient in zip(checks.gradients(result, ours), checks.gradients(wanted, exact)):
            close(got, gradient, torch.float32)


def test_scatter_update_compiles_once():
    call(torch_npu.scatter_update, draw(2, 5, 8), torch.tensor([1, 2]), draw(2, 3, 8), 1)
    with checks.no_compilation():
        call(torch_npu.scatter_update, draw(3, 99, 8), torch.tensor([1, 2, 9]), draw(3, 70, 8), 1)


def test_scatter_nd_update():
    data, updates = draw(3, 4, 5, strided=True), draw(2, 1, 5)
    indices, wanted = torch.tensor([[[2, 3]], [[0, 1]]]).int(), data.clone()
    wanted[2, 3], wanted[0, 1] = updates[:, 0]
    assert torch.equal(call(torch_npu.npu_scatter_nd_update, data, indices, updates), wanted)
    assert torch.equal(call(torch_npu.npu_scatter_nd_update, data, indices[:0], updates[:0]), data)
    assert torch_npu.npu_scatter_nd_update_(data, indices, updates) is data
    assert torch.equal(data, wanted)
    data, updates = (x.to(torch.float8_e8m0fnu) for x in (data, updates * 2))
    ours = call(torch_npu.npu_scatter_nd_update, data, indices, updates)
    close(ours[2, 3], updates[0, 0], torch.float8_e8m0fnu, slack=0)


@pytest.mark.parametrize("shape", [(8,), (1, 1, 8)])
def test_quant_scatter(shape):
    data, updates = torch.ones(3, 5, 8).char(), draw(2, 2, 8, dtype=torch.bfloat16, strided=True)
    places, scales, zero = [[2, 3], [0, 1]], draw(*shape) / 30, draw(*shape)
    codes = (updates.double() / scales + zero).round().clamp(-128, 127)
    ours, *others = checks.to("npu", (data, torch.tensor(places), updates, scales, zero))
    close(torch_npu.npu_quant_scatter(ours, *others), updated(data, places, codes, 1), torch.int8)
    assert torch_npu.npu_quant_scatter_(ours, *others) is ours
    close(ours, updated(data, places, codes, 1), torch.int8)


def starts():
    return torch.randperm(3)[:2]


CALLS = {
    "scatter_update": lambda: (draw(2, 5, 8), starts(), draw(2, 3, 8), 1),
    "npu_scatter_nd_update": lambda: (draw(3, 8), starts()[:, None], draw(2, 8)),
    "npu_quant_scatter": lambda: (draw(2, 5, 8).char(), starts(), draw(2, 3, 8), draw(8)),
    "npu_format_cast": lambda: (draw(3, 8), 29),
}


@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize("name", CALLS)
def test_tracing(name, suffix, exhaustive):
    def function(*args):
        return getattr(torch_npu, name + suffix)(*args)

    checks.replays(function, CALLS[name](), CALLS[name]())
    if exhaustive:
        checks.opcheck(getattr(torch.ops.npu, name + suffix).default, *CALLS[name]())
        checks.compiles(function, *CALLS[name](), dynamic=True)


@pytest.mark.parametrize(
    ("indices", "axis", "error"),
    [
        ([0, 3], 1, "3 updates from 3 on do not fit in 5"),
        ([-1, 0], 1, "from -1 on"),
        ([-6, 0], 1, "from -6 on"),
        ([[0, 0], [2, 0]], 1, "no batch 2"),
        ([0], 1, "do not fit"),
        ([0, 0], 2, "do not fit"),
        ([0.0, 0.0], 1, "int32 or int64"),
    ],
)
def test_scatter_update_refuses(indices, axis, error):
    with pytest.raises(RuntimeError, match=f"^scatter_update_: .*{error}"):
        call(torch_npu.scatter_update_, draw(2, 5, 8), torch.tensor(indices), draw(2, 3, 8), axis)


def test_other_refusals():
    with pytest.raises(RuntimeError, match=r"^npu_scatter_nd_update: .*3"):
        call(torch_npu.npu_scatter_nd_update, draw(3, 8), torch.tensor([[3]]), draw(1, 8))
    with pytest.raises(NotImplementedError, match=r"npu_quant_scatter .*round_mode"):
        call(torch_npu.npu_quant_scatter, *CALLS["npu_quant_scatter"](), round_mode="round")
    with pytest.raises(RuntimeError, match="npu_format_cast: there is no format 99"):
        torch_npu.npu_format_cast(draw(2, 2), 99)


@pytest.mark.parametrize("names", [torch_npu, torch.ops.npu])
@pytest.mark.parametrize("mode", [torch.enable_grad, FakeTensorMode])
def test_formats(names, mode):
    with mode():
        x = torch.ones(2, 3, 4, 5, device="npu", requires_grad=True)
        cast = names.npu_format_cast(
            x, acl_format=torch_npu.Format.FRACTAL_NZ, customize_dtype=torch.int8
        )
        assert [names.get_npu_format(t) for t in (x, cast, cast[0])] == [0, 29, 29]
        assert names.get_npu_format(names.npu_format_cast(x, cast)) == 29
        assert cast.requires_grad and names.npu_format_cast_(x, 2) is x
        assert names.get_npu_format(x) == 2
        assert names.get_npu_format(names.npu_format_cast_(x, cast)) == 29


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_graph_sees_and_sets_formats(backend):
    @torch.compile(backend=backend, fullgraph=True)
    def function(x, y):
        torch_npu.npu_format_cast_(y, 29)
        return torch_npu.npu_format_cast(x, 2), torch_npu.get_npu_format(x)

    for format in 29, 2:
        x, y = torch_npu.npu_format_cast(draw(2, 2).npu(), format), draw(2, 2).npu()
        cast, seen = function(x, y)
        assert [seen, *map(torch_npu.get_npu_format, (cast, y))] == [format, 2, 29]
