"""Each test calls twice or more: the first call takes the general way, and the rest a launcher."""

import ml_dtypes
import numpy as np
import pytest
import torch

import pypto
from pypto.error import FeError, PyptoRtError
from pypto.runtime import hooks
from pypto.runtime.kernel import Kernel


def doubler():
    @pypto.jit
    def double(x: pypto.Tensor([pypto.DYNAMIC, ...]), out: pypto.Tensor([pypto.DYNAMIC, ...])):
        for row in pypto.loop(0, x.shape[0], 4):
            out[row:, :] = x[row : row + 4, :] * 2

    return double


class Producer:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self):
        return self.array.__dlpack__()


WRAPPERS = {
    "torch": lambda x: x,
    "parameter": torch.nn.Parameter,
    "from_torch": pypto.from_torch,
    "numpy": lambda x: x.numpy(),
    "dlpack": lambda x: Producer(x.numpy()),
    "old dlpack": lambda x: OldProducer(x.numpy()),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_repeated_calls_work_in_place_without_the_general_way(wrap, monkeypatch):
    general, calls = Kernel.launch, []
    monkeypatch.setattr(Kernel, "launch", lambda *args: calls.append(general(*args)))
    double = doubler()
    for rows in 5, 1, 0, 9:
        x, out = torch.randn(rows + 1, 3)[1:], torch.zeros(rows, 3)
        double(wrap(x), wrap(out))
        assert torch.equal(out, x * 2)
    assert len(calls) == 1


def test_shapes_dtypes_and_aliases_may_alternate():
    double = doubler()
    for _ in range(3):
        for width in range(1, 4):
            for dtype in torch.float16, torch.bfloat16:
                x, out = torch.randn(5, width).to(dtype), torch.empty(5, width, dtype=dtype)
                double(x, out)
                double(out, out)
                assert torch.equal(out, x * 4)


def test_the_stride_of_an_axis_of_one_does_not_matter():
    double = doubler()
    for x in torch.randn(5, 1), torch.randn(1, 5).T, torch.randn(1, 7)[:, 3:4]:
        double(x, out := torch.empty(x.shape))
        double(x.numpy()[:, ::-1], again := np.empty(x.shape, np.float32))
        assert torch.equal(out, x * 2) and (again == out.numpy()).all()


def test_numpy_arrays_of_bfloat16():
    x = np.arange(12).reshape(4, 3).astype(ml_dtypes.bfloat16)
    doubler()(x, out := np.empty_like(x))
    assert out.tolist() == (x * 2).tolist()


def freed():
    x = torch.zeros(4, 3)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: np.zeros((4, 3), ">f4"), "'x' cannot share its memory"),
        (lambda: np.zeros((4, 3), object), "'x' cannot share its memory"),
        (lambda: torch.ones(1, 1, dtype=torch.cfloat).conj().imag, "resolve_neg"),
        (freed, "'x' has no memory"),
    ],
)
def test_unusable_memory_is_refused_even_after_a_good_call(make, text):
    double, x = doubler(), make()
    good = torch.zeros(x.shape)
    double(good.numpy() if isinstance(x, np.ndarray) else good, out := torch.zeros(x.shape))
    with pytest.raises(FeError, match=text):
        double(x, out)


@pytest.mark.parametrize("debugs", ["0", "1"])
def test_a_read_only_array_is_only_read(debugs, monkeypatch):
    monkeypatch.setenv("PYPTO_DEBUG", debugs)
    double, frozen, out = doubler(), np.ones((4, 3), np.float32), np.zeros((4, 3), np.float32)
    frozen.flags.writeable = False
    double(frozen, out)
    double(np.broadcast_to(frozen[0], (4, 3)), out)
    with pytest.raises(PyptoRtError, match="'out', but that array is read-only"):
        double(out, frozen)
    assert (out == 2).all() and (frozen == 1).all()


def test_autograd_notices_what_a_launch_writes(backend):
    double, x = doubler(), torch.randn(4, 3)
    for _ in range(3):
        weight, saved = torch.ones(4, 3, requires_grad=True), torch.ones(4, 3)
        of_input, of_output = (weight * x).sum(), (weight * saved).sum()
        double(x, saved)
        of_input.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            of_output.backward()


def test_inference_tensors_have_no_version_to_bump():
    double = doubler()
    with torch.inference_mode():
        for _ in range(2):
            double(x := torch.randn(4, 3), out := torch.empty(4, 3))
            assert torch.equal(out, x * 2)


@pytest.mark.parametrize("earlier_calls", [0, 2])
def test_an_observer_gets_launches_in_place_of_their_running(earlier_calls, monkeypatch):
    double, x, out, seen = doubler(), torch.ones(4, 3), torch.zeros(4, 3), []
    for _ in range(earlier_calls):
        double(x, torch.zeros(4, 3))
    monkeypatch.setattr(hooks, "observer", lambda *launch: seen.append(launch))
    double(x, out)
    ((run, written),) = seen
    assert not out.any() and [id(tensor) for tensor in written] == [id(out)]
    x += 1
    run()
    assert (out == 4).all() and len(seen) == 1


def test_a_tag_gives_the_format(monkeypatch):
    formats = []

    @pypto.jit
    def kernel(x: pypto.Tensor()):
        formats.append(x.format.name)

    plain, tagged = torch.zeros(16, 16), torch.zeros(16, 16)
    kernel(tagged)
    monkeypatch.setattr(hooks, "is_nz", lambda tensor: tensor is tagged)
    kernel(plain)
    kernel(tagged)
    assert formats == ["TILEOP_ND", "TILEOP_NZ"]


def test_torchs_profiler_shows_kernels_by_name():
    double, x = doubler(), torch.ones(4, 3)
    double(x, x)
    with torch.profiler.profile(record_shapes=True) as profile:
        double(x, x)
        double(x, x)
    shapes = [event.input_shapes for event in profile.events() if event.name == "pypto::double"]
    assert shapes == [[[4, 3], [4, 3]]] * 2 and (x == 8).all()
