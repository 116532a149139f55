"""`npu_cross_entropy_loss`, against torch's in FP64."""

import pytest
import torch
import torch.nn.functional as F
from npu.operators import checks
from npu.operators.checks import draw

import torch_npu

BF16, CLASSES = torch.bfloat16, 83


def arguments(rows=9, dtype=BF16):
    target = torch.randint(CLASSES, (rows,))
    target[1::4] = -100
    return (draw(rows, CLASSES, dtype=dtype) * 3).requires_grad_(), target


def check(x, target, weight=None, **options):
    ours, (wide, wide_weight) = checks.to("npu", (x, target, weight)), checks.wide((x, weight))
    loss, logs, zloss, lse = torch_npu.npu_cross_entropy_loss(*ours, **options)
    exact = torch.atleast_1d(F.cross_entropy(wide, target.long(), wide_weight, **options))
    checks.close(loss, exact, x.dtype)
    checks.close(logs, wide.log_softmax(-1), x.dtype)
    assert [(y.shape, y.dtype, y.device) for y in (zloss, lse)] == [
        ((0,), x.dtype, loss.device)
    ] * 2
    assert not logs.requires_grad
    checks.close(*checks.gradients(loss, ours), *checks.gradients(exact, wide), x.dtype)


@pytest.mark.parametrize(
    ("reduction", "is_weighted", "smoothing"),
    checks.sample(
        2,
        [
            ("none", False, 0.0),
            ("mean", True, 0.2),
            ("mean", False, 0.0),
            ("sum", True, 0.0),
            ("none", True, 1.0),
            ("sum", False, 0.1),
        ],
    ),
)
def test_the_loss_and_its_gradient(reduction, is_weighted, smoothing, dtype):
    weight = torch.rand(CLASSES) if is_weighted else None
    for rows in 9, 1, 0, 300:
        check(*arguments(rows, dtype), weight, reduction=reduction, label_smoothing=smoothing)


@checks.slow
def test_strided_arguments_and_a_class_that_is_ignored():
    x, target = arguments()
    target = checks.spread(target.clamp(min=3).int(), 2)
    check(checks.spread(x.detach()).requires_grad_(), target, ignore_index=3)


@checks.slow
def test_masked_and_large_logits():
    x, target = arguments(dtype=torch.float32)
    x = x.detach() + 1e4
    x[:, 0] = -torch.inf
    check(x.requires_grad_(), target.masked_fill(target == 0, 1), reduction="none")


@checks.slow
def test_the_mean_of_ignored_rows_is_nan_and_has_no_gradient():
    x, target = arguments()
    check(x, torch.full_like(target, -100))


def loss(x, target):
    return torch_npu.npu_cross_entropy_loss(x, target, reduction="none")


def test_lengths_compile_nothing():
    def step(rows):
        given = arguments(rows)
        checks.gradients(loss(*given)[0], given)

    step(9)
    with checks.no_compilation():
        for rows in 1, 200, 0:
            step(rows)


@checks.slow
def test_opcheck_and_graphs():
    checks.opcheck(torch_npu.npu_cross_entropy_loss, *arguments())
    checks.compiles(loss, *arguments(), dynamic=True)
    checks.replays(loss, arguments(), arguments())


@pytest.mark.parametrize(
    ("wrong", "text"),
    [
        ({"target": torch.full((9,), CLASSES)}, str(CLASSES)),
        ({"target": torch.full((9,), -1)}, "no class -1"),
        ({"target": torch.zeros(1, dtype=torch.int64)}, "9 rows have 1 targets"),
        ({"target": torch.zeros(9)}, "class indices"),
        ({"weight": torch.ones(1)}, "one weight"),
        ({"input": torch.ones(9)}, "shape"),
        ({"reduction": "all"}, "'all'"),
        ({"label_smoothing": 1.5}, "1.5"),
    ],
)
def test_wrong_arguments(wrong, text):
    given = dict(zip(["input", "target"], arguments()), reduction="none")
    with pytest.raises(RuntimeError, match=f"^npu_cross_entropy_loss: .*{text}"):
        torch_npu.npu_cross_entropy_loss(**given | wrong)


@pytest.mark.parametrize("name", ["lse_square_scale_for_zloss", "return_zloss"])
def test_the_z_loss_is_left_out(name):
    with pytest.raises(NotImplementedError, match=f"npu_cross_entropy_loss.*{name}"):
        torch_npu.npu_cross_entropy_loss(*arguments(), **{name: True})
