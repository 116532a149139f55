import inspect
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pypto.compat import config, log
from pypto.compat import options as o
from pypto.compat.options_tiles import TileL0Info, TileL1Info
from pypto.compat.platform import platform
from pypto.error import FeError, PassError
from pypto.language.enums import CompStage, LogLevel, PassConfigKey, RunMode
from pypto.language.options import defaults
from pypto.language.symbolic import SymbolicScalar
from pypto.pypto_impl import LogTopFolder


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    for name in ("_pass_defaults", "_pass_configs"):
        monkeypatch.setattr(config, name, dict(getattr(config, name)))
    before = dict(defaults)
    o.reset_options()
    yield
    o.reset_options()
    defaults.update(before)


def test_inner_scopes_inherit_and_are_undone():
    o.set_vec_tile_shapes(1, 2)
    with pytest.raises(KeyError), o.options(host_options={"compile_timeout": 5}):
        assert o.get_vec_tile_shapes() == [1, 2]
        o.set_vec_tile_shapes(np.int32(3), SymbolicScalar(4))
        assert (o.get_vec_tile_shapes(), o.option("host", "compile_timeout")) == ([3, 4], 5)
        raise KeyError
    assert (o.get_vec_tile_shapes(), o.option("host", "compile_timeout")) == ([1, 2], 600)


def test_a_decorated_function_keeps_its_signature_and_may_recurse():
    @o.options(vec_tile_shapes=[8])
    def nested(depth, extra=None):
        o.set_vec_tile_shapes(depth)
        return [*(nested(depth - 1) if depth else []), *o.get_vec_tile_shapes()]

    assert str(inspect.signature(nested)) == "(depth, extra=None)"
    assert nested(2) == [0, 1, 2] and o.get_vec_tile_shapes() == []


def test_a_scope_that_closes_late_changes_nothing():
    def loop():
        with o.options(vec_tile_shapes=[1]):
            yield

    with o.options():
        next(abandoned := loop())
    with o.options(vec_tile_shapes=[2]):
        abandoned.close()
        assert o.get_vec_tile_shapes() == [2]


def test_threads_see_the_process_scope_and_keep_their_changes():
    o.set_vec_tile_shapes(1)
    with ThreadPoolExecutor(1) as pool:
        with o.options(vec_tile_shapes=[2]):
            assert pool.submit(o.get_vec_tile_shapes).result() == [1]
        pool.submit(o.set_vec_tile_shapes, 3).result()
        assert pool.submit(o.get_vec_tile_shapes).result() == [3]
    assert o.get_vec_tile_shapes() == [1]


def test_cube_tiles_complete_k():
    o.set_cube_tile_shapes([16, 32], (64, 128), [8, 8])
    assert o.get_cube_tile_shapes() == ([16, 32], [64, 128, 128], [8, 8], False)
    with o.options(cube_tile_shapes=[[1, 2], [3, 4, 5], [6, 7], True]):
        assert o.get_cube_tile_shapes() == ([1, 2], [3, 4, 5], [6, 7], True)


def test_conv_tiles_are_stored_by_value():
    l1 = TileL1Info(1, SymbolicScalar(2), tileN=16)
    o.set_conv_tile_shapes(l1)
    l1.tileN = 32
    assert o.get_conv_tile_shapes() == (TileL1Info(1, 2, tileN=16), TileL0Info(), False)
    o.set_conv_tile_shapes(l1, TileL0Info(tileK=8))
    assert o.get_conv_tile_shapes() == (l1, TileL0Info(tileK=8), True)


@pytest.mark.parametrize("group", ["pass", "host", "codegen", "verify", "debug", "operation"])
def test_a_setter_takes_what_its_getter_gives(group):
    setter, getter = getattr(o, f"set_{group}_options"), getattr(o, f"get_{group}_options")
    before = getter()
    assert list(before) == list(inspect.signature(setter).parameters)
    setter(**before)
    setter()
    assert getter() == before


def test_values_are_normalised_and_copied():
    counts = {"DEFAULT": 2, "func1_2": (4, "left"), "label": 1}
    o.set_pass_options(sg_set_scope=3, cube_l1_reuse_setting=counts, cube_nbuffer_setting={0: 2})
    o.set_options(runtime_options={"run_mode": RunMode.SIM})
    o.set_host_options(compile_stage=CompStage.TILE_GRAPH)
    o.get_pass_options()["cube_nbuffer_setting"].clear()
    stored = o.get_pass_options()
    assert stored["sg_set_scope"] == (3, False, False) and stored["cube_nbuffer_setting"] == {0: 2}
    assert stored["cube_l1_reuse_setting"] == counts
    assert repr((o.option("runtime", "run_mode"), o.option("host", "compile_stage"))) == "(1, 2)"


@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("runtime.not_exist", 1, "key: runtime.not_exist does not exist."),
        ("runtime.run_mode", 2, "'runtime.run_mode' is 2, which doesn't within the value range"),
        ("pass.ooo_sched_mode", "x", "doesn't within the value range"),
        ("pass.cube_nbuffer_setting", {-2: 1}, "doesn't within the value range"),
        ("pass.cube_l1_reuse_setting", {0: (1, "up")}, "doesn't within the value range"),
        (
            "host.compile_timeout",
            "1",
            "CHECK FAILED: ErrCode: F00001! Enum: ExternalError::INVALID_TYPE\n"
            "Option 'host.compile_timeout' has invalid type. Expected int64, but got string",
        ),
        ("pass.enable_slice", 1, "Expected bool, but got int64"),
        ("codegen.soc_version", True, "Expected string, but got bool"),
        ("debug.dump_pass_graph", [1, 2], "Expected list[string], but got list[int64]"),
        ("verify.pass_verify_error_tol", "1", "Expected list[double], but got string"),
        ("pass.vec_nbuffer_setting", [1], "Expected dict[int64, int64], but got list[int64]"),
        ("debug.dump_pass_graph", ["a", 1], "type at index 1. Expected str, but got int"),
        ("pass.sg_set_scope", "1", "has invalid type. Expected int64 or tuple, but got str."),
        ("pass.sg_set_scope", -2, "scope_id -2 is out of range. Expected -1~2147483647."),
        ("pass.sg_set_scope", (1, True), "Expected 3"),
        ("pass.sg_set_scope", (1, 1, True), "Expected bool"),
        ("pass.vec_nbuffer_setting", {0: 1, "DEFAULT": 2}, "cannot mix"),
    ],
)
def test_a_bad_option_is_refused_and_nothing_is_set(key, value, text):
    group, name = key.split(".")
    with pytest.raises(FeError, match=re.escape(text)):
        o.set_options(vec_tile_shapes=[1], **{f"{group}_options": {name: value}})
    assert o.get_vec_tile_shapes() == []


@pytest.mark.parametrize(
    ("misuse", "error", "text"),
    [
        (lambda: o.set_pass_options(sg_set_ooo_scope=-2), ValueError, "ooo_scope: '-2'. Expected"),
        (lambda: o.set_semantic_label("func1_2"), FeError, "function-granularity hashOrder"),
        (lambda: o.set_cube_tile_shapes([1], [1, 1], [1, 1]), FeError, "2 entries, got [1]"),
        (lambda: o.set_vec_tile_shapes(SymbolicScalar("n")), FeError, "got (n,)"),
        (lambda: o.options(print), FeError, "parentheses"),
        (lambda: config.get_global_config("a.b"), FeError, "key: a.b does not exist."),
        (lambda: setattr(platform, "npuarch", "x86"), FeError, "got 'x86'"),
        (
            lambda: config.set_pass_default_config(PassConfigKey.KEY_DUMP_GRAPH, 1),
            PassError,
            "Expected boolean type, but received int",
        ),
    ],
)
def test_misuse(misuse, error, text):
    with pytest.raises(error, match=re.escape(text)):
        misuse()


def test_a_changed_default_survives_a_reset():
    config.set_global_config("pass.enable_slice", True)
    config.set_global_config("codegen.parallel_compile", 4)
    o.set_pass_options(enable_slice=False)
    assert o.get_pass_options()["enable_slice"] is False
    o.reset_options()
    assert o.get_pass_options()["enable_slice"] is True
    assert config.get_global_config("codegen.parallel_compile") == 4


def test_a_pass_has_its_own_switches():
    config.set_pass_config("strategy", "one", PassConfigKey.KEY_DUMP_GRAPH, True)
    assert config.get_pass_configs("strategy", "one").dumpGraph
    assert not config.get_pass_config("strategy", "other", PassConfigKey.KEY_DUMP_GRAPH, False)


def test_the_log_level_filters_messages(capsys):
    log.set_log_level(LogLevel.ERROR)
    log.log_warn("hidden")
    log.log_fatal("shown", 1)
    assert capsys.readouterr().err == "[FATAL] shown 1\n"


def test_asking_for_the_output_folder_creates_nothing(tmp_path, monkeypatch):
    monkeypatch.delenv("TILE_FWK_OUTPUT_DIR", raising=False)
    monkeypatch.setenv("ASCEND_WORK_PATH", str(tmp_path))
    folder = LogTopFolder()
    assert folder == LogTopFolder() and f"_{os.getpid()}_" in folder
    assert folder.startswith(str(tmp_path / "pypto" / "output_")) and not any(tmp_path.iterdir())
