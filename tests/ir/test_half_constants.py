import pytest
import torch

from pypto.ir.types import Type


@pytest.mark.parametrize(("ours", "theirs"), [(Type.BF16, torch.bfloat16), (Type.F16, torch.half)])
def test_constants_round_as_torch_does(ours, theirs):
    ties = torch.randint(-(2**15), 2**15, (200,), dtype=torch.int32) << 16 | 0x8000
    edges = torch.tensor([0.0, -0.0, 3.4e38, -torch.inf, 1e-40, 65520.0, 0.1])
    x = torch.cat([ties.view(torch.float32).nan_to_num(1.0), edges, torch.randn(100)])
    wanted = x.to(theirs)
    assert [ours.half_bits(v) for v in x.tolist()] == wanted.view(torch.uint16).tolist()
    assert [ours.fit(v) for v in x.tolist()] == wanted.tolist()
    assert ours.fit(torch.nan) != ours.fit(torch.nan)
    assert ours.limits == (torch.finfo(theirs).min, torch.finfo(theirs).max)
