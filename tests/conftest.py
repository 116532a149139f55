import gc
import os
import random
import shutil
import signal
import tempfile

import pytest
import torch

os.environ["PYPTO_VERIFY_IR"] = "1"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run slow suites whole, not a sample")
    parser.addoption(
        "--gpu", action="store_true", help="run the tests of every back end on the GPU one alone"
    )
    parser.addoption(
        "--compile", action="store_true", help="also compile what Triton's interpreter runs"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --all")
    config.addinivalue_line(
        "markers",
        "sampled(cases=None): without --all, runs a seeded sample of its cases: so many, or else "
        "enough to have each value of each parameter",
    )
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C
    os.environ["PYPTO_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="openpto-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(folder, "triton"))


def pytest_generate_tests(metafunc):
    explicit = (mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "backend" in metafunc.fixturenames and not any("backend" in names for names in explicit):
        backends = ["gpu"] if metafunc.config.getoption("--gpu") else ["interpreter", "cpu"]
        metafunc.parametrize("backend", backends, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        items[:] = [item for item in items if {"gpu", "cuda"} & _fixtures(item)]
    elif not config.getoption("--all"):
        left_out = _left_out(items)
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def _left_out(items):
    left_out, cases = {item for item in items if item.get_closest_marker("slow")}, {}
    for item in items:
        if item.get_closest_marker("sampled") and hasattr(item, "callspec"):
            cases.setdefault(item.function, []).append(item)
    for function, rest in cases.items():
        random.Random(function.__name__).shuffle(rest)
        count = rest[0].get_closest_marker("sampled").kwargs.get("cases")
        left_out.update(rest[count:] if count else _redundant(rest))
    return left_out


def _redundant(cases):
    """What is left once the case with the most new values has been taken, again and again."""
    values = {x: {(name, id(value)) for name, value in x.callspec.params.items()} for x in cases}
    while new := max(values.values(), key=len, default=None):
        values = {case: own - new for case, own in values.items() if own is not new}
    return values


def _fixtures(item):
    chosen = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    return {*item.fixturenames, chosen}


@pytest.fixture
def exhaustive(request):
    """Whether slow suites run whole."""
    return request.config.getoption("--all")


@pytest.fixture
def gpu(request):
    """Kernels run with the GPU back end: on a GPU if there is one, else in Triton's interpreter."""
    pytest.importorskip("triton")
    from gpu import running

    running.also_compiles = request.config.getoption("--compile")
    with running.gpu_back_end():
        yield


@pytest.fixture
def backend(request, monkeypatch):
    """Runs the test on each back end. A kernel keeps the back end of its first call."""
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    else:
        monkeypatch.setenv("PYPTO_BACKEND", request.param)
    return request.param


@pytest.fixture(autouse=True, scope="module")
def old_objects_frozen():
    """Each full collection would otherwise walk all of torch and of the earlier tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
