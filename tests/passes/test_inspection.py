"""The check at launch of whether iterations write to the same place."""

import pytest
import torch

import pypto
from pypto import DYNAMIC, Tensor
from pypto._tuning import tuned
from pypto.backends.interpreter.machine import Machine
from pypto.ir import scalar
from pypto.ir import tile as ir
from pypto.passes.tile import inspection

Rows = Tensor([DYNAMIC, 32])


@pytest.fixture
def verdicts(interpreted_after, monkeypatch):
    """Whether each launch found the iterations apart."""

    def spy(machine, node):
        if isinstance(node, ir.For) and node.apart.terms:
            verdicts.append(scalar.evaluate(node.apart, machine.syms))
        execute(machine, node)

    verdicts, execute = [], Machine.execute
    interpreted_after(inspection)
    monkeypatch.setattr(Machine, "execute", spy)
    return verdicts


@pytest.mark.parametrize("is_tiled", [False, True])
@pytest.mark.parametrize(
    "slots", [[1, 5, 10], [4, 5, 6, 7, 0], [3, -1, 2, -1], [4, 5, 4], [0, 1, 11, 11]], ids=str
)
def test_tokens_may_share_a_page_but_not_a_row(verdicts, slots, is_tiled):
    @pypto.jit
    def store(x: Tensor([DYNAMIC, 2, 8]), slots: Tensor([DYNAMIC]), pages: Tensor([DYNAMIC, ...])):
        for t in pypto.loop(x.shape[0]):
            if (slot := slots[t]) >= 0:
                if is_tiled:
                    pages[slot // 4, :, slot % 4] = x[t]
                else:
                    pages[slot // 4, slot % 4] = x[t]

    x, wanted, used = torch.randn(len(slots), 2, 8), torch.zeros(3, 4, 2, 8), []
    pages = (wanted.transpose(1, 2) if is_tiled else wanted).contiguous().clone()
    for token, slot in zip(x, slots):
        if slot >= 0:
            wanted[divmod(slot, 4)] = token
            used.append(slot)
    with tuned(inspection_cycles=0, inspection_cycles_per_row=0):
        store(x, torch.tensor(slots), pages)
    assert torch.equal(pages.transpose(1, 2) if is_tiled else pages, wanted)
    assert verdicts == [len(set(used)) == len(used)]


@pytest.mark.parametrize("shift", [0, 1])
def test_two_caches_share_a_watch_only_if_they_share_their_places(verdicts, shift):
    @pypto.jit
    def store(x: Rows, slots: Tensor([DYNAMIC]), keys: Rows, values: Rows):
        assert keys.shape[0] == values.shape[0]
        for t in pypto.loop(x.shape[0]):
            slot = slots[t]
            keys[slot] = x[t]
            values[slot // (1 + shift)] = x[t] * 2

    x, slots = torch.randn(4, 32), torch.tensor([3, 2, 0, 5])
    found, wanted = torch.zeros(2, 2, 6, 32)
    for row, slot in zip(x, slots):
        wanted[0, slot], wanted[1, slot // (1 + shift)] = row, row * 2
    with tuned(inspection_cycles=0, inspection_cycles_per_row=0):
        store(x, slots, *found)
    assert torch.equal(found, wanted)
    assert verdicts == [not shift]
