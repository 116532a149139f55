"""The options and tile shapes that only some releases have."""

import inspect

import pytest
import torch
from compat.evidence import release_of

import pypto
from pypto import Tensor, experimental, pypto_impl
from pypto.error import FeError

ANY = object()  # stands for a default that no release documents
ATOMIC = "sg_set_atomic_scope"

# The default, another value, some wrong ones, and the release that the other value implies.
KEYS = {
    "pass.pg_upper_bound": (10000, 0, [-1, "1"], "0.2.0"),
    "pass.pg_skip_partition": (False, True, [1], "0.2.0"),
    "pass.vec_nbuffer_mode": (1, 2, [1.5], "0.1.1"),
    "pass.cube_nbuffer_mode": (0, 2, ["1"], "0.1.1"),
    "pass.cube_l1_reuse_mode": (1, -7, [[1]], "0.1.1"),
    "pass.sg_cube_parallel_num": (ANY, 24, [0, 25], "0.1.0"),
    "pass.experimental": (
        ANY,
        {ATOMIC: 10000},
        [1, {"x": 1}, *({ATOMIC: n} for n in (-2, 0, 10001))],
        "0.3.0",
    ),
    "pass.pg_parallel_lower_bound": (20, 1, [-1], "head"),
    "pass.pg_lower_bound": (512, 1, [-1], "head"),
    "pass.pg_partition_algorithm": ("Iso", "Osp", [1], "head"),
    "pass.mg_copyin_upper_bound": (104857600, 1, [-1], "head"),
    "pass.mg_vec_parallel_lb": (48, 1, [-1], "head"),
    "pass.copyout_resolve_coalescing": (0, 1, [-1], "head"),
    "pass.ooo_sort_mode_aic": ("", "a", [1], "head"),
    "pass.ooo_sort_mode_aiv": ("", "a", [1], "head"),
    "pass.auto_mix_partition": (0, 1, [2], "head"),
    "runtime.stitch_function_inner_memory": (10, 8192, [-1], "0.2.0"),
    "runtime.stitch_function_outcast_memory": (50, 4096, [-1], "0.2.0"),
    "runtime.stitch_function_num_initial": (128, 0, [-1], "0.2.0"),
    "runtime.stitch_function_num_step": (0, 20, [-1], "0.2.0"),
    "runtime.stitch_function_size": (20000, 1, [-1], "0.2.0"),
    "runtime.stitch_cfgcache_size": (0, 2**32, [-1], "0.2.0"),
    "runtime.triple_stream_sched": (False, True, [1], "0.2.0"),
    "runtime.cfgcache_device_task_num": (ANY, 100, [-1], "0.1.0"),
    "runtime.cfgcache_root_task_num": (ANY, 1000, [-1], "0.1.0"),
    "runtime.cfgcache_leaf_task_num": (ANY, 10000, [-1], "0.1.0"),
    "runtime.stitch_function_num_per_pool": (
        [0, 0, 0],
        [0, 1, 1024],
        [1, [1, 1], [0, 0, 1025], [-1, 0, 0], [0, 0, 0.5]],
        "0.3.0",
    ),
    "runtime.ready_on_host_tensors": ([], ["a", ("b", "c")], [[("a",)], [("a", 1)]], "0.3.0"),
    "runtime.launch_early_mode": (0, 2, [3], "head"),
    "operation.force_combine_axis": (False, True, [1], "0.2.0"),
    "host.compile_monitor_enable": (1, False, [3], "0.2.0"),
    "host.compile_timeout_stage": (0, -1, [-2], "9.1.0"),
    "host.only_codegen": (ANY, True, [1], "0.1.0"),
    "codegen.codegen_expression_fusion": (ANY, True, [1], "0.1.0"),
    "debug.profile_enable": (ANY, True, [1], "0.1.0"),
    "codegen.vf_compiler": (True, False, [0], "0.3.0"),
    "debug.simd_printf_fifo_size_per_core": (0, 4096, [-1], "0.3.0"),
    "generic.experimental_pgo_path": (ANY, "profile", [1], "0.3.0"),
    "generic.experimental_pgo_update": (ANY, True, [1], "0.3.0"),
}
M, K, N = [16, 32], [64, 128], [256, 512]
CUBE = M, [64, 128, 128], N


@pytest.fixture(autouse=True)
def scoped(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    with pypto.options():
        yield


def accessors(group):
    home = experimental if group == "operation" else pypto
    return getattr(home, f"set_{group}_options"), getattr(home, f"get_{group}_options")


def current(key):
    return pypto.get_current_scope().get_options_prefix(key)


@pytest.mark.parametrize("key", KEYS)
def test_a_key_is_stored_by_each_way_to_set_it(key):
    (group, name), (default, value, _, _) = key.split("."), KEYS[key]
    (setter, getter), given = accessors(group), {f"{group}_options": {name: value}}

    def stored():
        assert getter()[name] == current(key)
        return repr(current(key))

    before = stored()
    assert default is ANY or before == repr(default)
    with pypto.options(**given):
        assert stored() == repr(value)
    for change in lambda: setter(**{name: value}), lambda: pypto.set_options(**given):
        assert stored() == before
        change()
        setter(**{name: None})
        assert stored() == repr(value) and f"{key} = {value!r}" in pypto.get_options_tree()
        pypto.reset_options()


@pytest.mark.parametrize("key", KEYS)
def test_jit_takes_a_key_and_no_result_changes(key):
    (group, name), value = key.split("."), KEYS[key][1]

    @pypto.jit(**{f"{group}_options": {name: value}})
    def kernel(x: Tensor([4])):
        assert current(key) == value
        x[:] = x + 1.0

    kernel(x := torch.arange(4.0))
    assert x.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("key", KEYS)
def test_a_wrong_value_is_refused(key):
    group, name = key.split(".")
    for value in KEYS[key][2]:
        with pytest.raises(FeError, match=ATOMIC + "|" + name):
            accessors(group)[0](**{name: value})


@pytest.mark.parametrize("key", KEYS)
def test_a_key_implies_its_release(key):
    (group, name), (_, value, _, release) = key.split("."), KEYS[key]
    given = {f"{group}_options": {name: value}}
    assert release_of(lambda: pypto.set_options(**given)) == release
    assert release_of(list) == "head"
    with pypto.options(**given):
        assert release_of(list) == release


@pytest.mark.parametrize(
    ("call", "release"),
    [
        (lambda: experimental.set_operation_config(combine_axis=True), "0.1.0"),
        (lambda: pypto.set_runtime_options(run_mode=0), "0.1.1"),
        (lambda: pypto.set_runtime_options(**pypto.get_runtime_options()), "0.1.1"),
        (lambda: pypto.set_host_options(**pypto.get_host_options()), "head"),
        (lambda: pypto.set_cube_tile_shapes(M, K, N, True), "head"),
        (lambda: pypto.set_cube_tile_shapes(M, K, N, True, False), "0.1.1"),
        (lambda: pypto.set_cube_tile_shapes(M, K, N, enable_multi_data_load=True), "0.1.1"),
        (lambda: pypto.set_cube_tile_shapes(M, K, N, set_l1_tile=True), "0.1.0"),
        (lambda: pypto.set_options(cube_tile_shapes=[M, K, N, True, False]), "0.1.1"),
        (lambda: pypto.set_conv_tile_shapes(pypto_impl.TileL1Info()), "head"),
        (lambda: pypto.set_convbp_input_tile_shapes(*gradient_tile()), "0.3.0"),
        (pypto.get_convbp_filter_tile_shapes, "0.3.0"),
        (lambda: experimental.set_runtime_options(run_mode=0), "0.3.0"),
        (lambda: experimental.auto_mix_partition(1), "0.3.0"),
        (pypto.get_generic_options, "0.3.0"),
    ],
)
def test_a_call_implies_its_release(call, release):
    assert release_of(call) == release


def test_the_pass_functions_show_nine_keys_whatever_is_set():
    nine = """vec_nbuffer_setting cube_l1_reuse_setting cube_nbuffer_setting sg_set_scope
        sg_set_ooo_scope ooo_sched_mode auto_mix_partition sg_set_tunevf_mode enable_slice"""
    pypto.set_pass_options(pg_lower_bound=1, pg_upper_bound=2, experimental={ATOMIC: -1})
    assert [*inspect.signature(pypto.set_pass_options).parameters] == nine.split()
    assert [*pypto.get_pass_options()] == nine.split()


@pytest.mark.parametrize(
    "call",
    [
        lambda: pypto.set_pass_options(experimental={ATOMIC: 1}, sg_set_ooo_scope=1),
        lambda: pypto.options(pass_options={"experimental": {ATOMIC: 1}, "sg_set_ooo_scope": 1}),
        lambda: experimental.set_runtime_options(stitch_function_num_per_pool=[1, 1]),
        lambda: experimental.set_runtime_options(stitch_function_num_per_pool=[1, 1, True]),
        *(lambda x=x: experimental.auto_mix_partition(x) for x in (2, -1, True, 1.0, "1", None)),
    ],
)
def test_these_are_value_errors(call):
    with pytest.raises(ValueError, match=r"atomic_scope|per_pool|auto_mix_partition"):
        call()


def test_the_runtime_functions_of_both_releases_share_the_group():
    pypto.set_runtime_options(stitch_function_num_per_pool=(1, 2, 3))
    experimental.set_runtime_options(stitch_function_size=7)
    assert experimental.get_runtime_options() == {"stitch_function_num_per_pool": [1, 2, 3]}
    assert [*inspect.signature(experimental.set_runtime_options).parameters] == [
        *experimental.get_runtime_options()
    ]
    whole = dict(pypto.get_runtime_options())
    assert (whole["stitch_function_size"], whole["stitch_function_max_num"]) == (7, 128)
    assert {key.removeprefix("runtime.") for key in KEYS if "runtime." in key} <= whole.keys()


def test_experimental_sets_keys_under_other_names():
    experimental.set_operation_config(force_combine_axis=True, combine_axis=False)
    assert experimental.get_operation_options() == {
        "force_combine_axis": True,
        "combine_axis": False,
    }
    experimental.auto_mix_partition(value=1)
    assert pypto.get_pass_options()["auto_mix_partition"] == 1


def test_a_host_copy_may_stand_beside_its_device_tensor():
    @pypto.jit(runtime_options={"ready_on_host_tensors": [("counts", "on_host")]})
    def kernel(counts: Tensor([2]), on_host: Tensor([2]), out: Tensor([2])):
        out[:] = counts * on_host[1]

    counts = torch.tensor([2, 3], dtype=torch.int32)
    kernel(counts.npu(), counts, out := torch.zeros_like(counts).npu())
    assert out.cpu().tolist() == [6, 9]


@pytest.mark.parametrize(
    ("flags", "keywords", "splits"),
    [
        ([True], {}, True),
        ([True, False], {}, False),
        ([False, True], {}, True),
        ([True], {"enable_split_k": False}, False),
        ([False], {"enable_split_k": True}, True),
        ([], {"enable_multi_data_load": True}, False),
        ([], {"set_l1_tile": True}, False),
        ([], {"enable_multi_data_load": False, "enable_split_k": True}, True),
    ],
)
def test_the_load_hint_is_not_split_k(flags, keywords, splits):
    pypto.set_cube_tile_shapes(M, K, N, *flags, **keywords)
    assert pypto.get_cube_tile_shapes() == (*CUBE, splits)
    if not keywords:
        pypto.reset_options()
        with pypto.options(cube_tile_shapes=[M, K, N, *flags]):
            assert pypto.get_cube_tile_shapes() == (*CUBE, splits)


def test_the_current_scope_gives_hints_and_global_keys():
    with pypto.options(vec_tile_shapes=[2, 8], matrix_size=[1, 2, 3]):
        pypto.set_cube_tile_shapes(m=M, k=K, n=N, enable_split_k=True)
        assert (current("vec_tile_shapes"), current("matrix_size")) == ([2, 8], [1, 2, 3])
        cube = current("cube_tile_shapes")
        assert (cube.m, cube.k, cube.n, cube.enableSplitK) == (*CUBE, True)
    assert (current("vec_tile_shapes"), current("simulation.accuracy_level")) == ([], 1)


def gradient_tile(size=16):
    return pypto_impl.ConvBpTileL1Info(size, 32, tileNL1=48), pypto_impl.ConvBpTileL0Info(1, 2, 3)


@pytest.mark.parametrize(("which", "other"), [("input", "filter"), ("filter", "input")])
def test_the_tiles_of_a_gradient_are_scoped(which, other):
    key = f"convbp_{which}_tile_shapes"
    setter, getter = getattr(pypto, f"set_{key}"), getattr(pypto, f"get_{key}")
    setter(**dict(zip(["tile_l1_info", "tile_l0_info"], gradient_tile())))
    with pypto.options(**{key: gradient_tile(64)}):
        assert getter() == gradient_tile(64) != gradient_tile()
    l1, l0 = getter()
    assert (l1.tileML1, l1.tileKL1, l1.tileNL1) == (16, 32, 48)
    assert (l0.tileML0, l0.tileKL0, l0.tileNL0) == (1, 2, 3)
    assert getattr(pypto, f"get_convbp_{other}_tile_shapes")()[0].tileML1 == 0


def test_the_conv_tiles_have_names_at_the_top():
    pypto.set_conv_tile_shapes(pypto.TileL1Info(1, tileN=16), pypto.TileL0Info(tileK=8))
    l1, l0, given = pypto.get_conv_tile_shapes()
    assert (l1.tileHin, l1.tileN, l0.tileK, given) == (1, 16, 8, True)
    assert l1 == pypto_impl.TileL1Info(1, tileN=16) and isinstance(l0, pypto_impl.TileL0Info)
