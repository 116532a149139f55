"""An unknown name, keyword or key gets an error with the nearest known one."""

import importlib
import inspect

import pytest
import torch
from forms import run

import pypto
from pypto import Tensor, experimental, pypto_impl
from pypto.error import PyptoError
from pypto.language import ops

TILE = [16, 16]
MODULES = {
    "pypto": ("set_vec_tile_shape", "set_vec_tile_shapes"),
    "pypto.op": ("mat_mul", "matmul"),
    "pypto.op.reduction": ("a_max", "amax"),
    "pypto.operator": ("rmsnorm", "rms_norm"),
    "pypto.operation": ("asemble", "assemble"),
    "pypto.experimental": ("assume_divisable", "assume_divisible"),
    "pypto.distributed": ("shmem_putt", "shmem_put"),
    "pypto.frontend": ("jitt", "jit"),
    "pypto.frontend.parser.entry": ("JitWrapper", "JitCallableWrapper"),
    "pypto.runtime": ("_device_sync", "_device_synchronize"),
    "pypto.pypto_impl": ("TileL1info", "TileL1Info"),
    "pypto.converter": ("fromtorch", "from_torch"),
    "pypto.tensor": ("TensorAnotation", "TensorAnnotation"),
    "pypto.symbolic_scalar": ("Symint", "SymInt"),
    "pypto.error": ("FEError", "FeError"),
    "pypto._controller": ("loop_unrol", "loop_unroll"),
}
MISTAKES = [
    ("DT_FP32", lambda x: pypto.dt_fp32),
    ("DT_BF16", lambda x: pypto.DataType.BF16),
    ("SIM", lambda x: pypto.RunMode.sim),
    ("valid_shape", lambda x: x.validshape),
    ("pypto.stack", lambda x: x.stack()),
    ("keepdim", lambda x: pypto.sum(x, 0, keepdims=True)),
    ("keepdim", lambda x: x.sum(0, keep_dim=True)),
    ("keepdim", lambda x: x.argmax(0, keepdims=True)),
    ("largest", lambda x: x.topk(2, larges=True)),
    ("valid_shape", lambda x: x.view([4], [0], validshape=[2])),
    ("offsets", lambda x: pypto.assemble(x, offset=[0], dst=x)),
    ("alpha", lambda x: x.add(x, alhpa=2)),
    ("other", lambda x: pypto.add(x, others=x, alpha=2)),
    ("input", lambda x: pypto.sin(inpt=x)),
    ("scalar", lambda x: pypto.cond(scaler=1)),
    ("lineno", lambda x: pypto.cond(1, line_no=1)),
    ("dtype", lambda x: pypto.tensor([4], d_type=x.dtype)),
    ("dynamic_axis", lambda x: pypto.from_torch(torch.ones(1), dynamic_axes=[0])),
    ("enable_split_k", lambda x: pypto.set_cube_tile_shapes(TILE, TILE, TILE, enable_splitk=True)),
    ("set_l1_tile", lambda x: pypto.set_cube_tile_shapes(TILE, TILE, TILE, set_l1_tiles=True)),
    ("tileHin", lambda x: pypto.TileL1Info(tile_hin=1)),
    ("tileKL0", lambda x: setattr(pypto_impl.ConvBpTileL0Info(), "tileK0", 1)),
    ("runtime_options", lambda x: pypto.jit(runtime_option={})),
    ("use_cache", lambda x: pypto.jit(usecache=False)),
    ("generic_options", lambda x: pypto.options(generic={})),
    ("vec_tile_shapes", lambda x: pypto.set_options(vec_tile_shape=[1])),
    ("pg_upper_bound", lambda x: pypto.set_pass_options(pg_upperbound=1)),
    ("pg_upper_bound", lambda x: pypto.get_pass_options()["pg_upperbound"]),
    ("run_mode", lambda x: pypto.options(runtime_options={"runmode": 1})),
    ("combine_axis", lambda x: experimental.set_operation_config(combine_axes=True)),
    ("sg_set_atomic_scope", lambda x: pypto.set_pass_options(experimental={"atomic_scope": 1})),
    (
        "host.only_codegen",
        lambda x: pypto.get_current_scope().get_options_prefix("hst.only_codegen"),
    ),
    ("matrix_size", lambda x: pypto.get_current_scope().get_options_prefix("matrix_sizes")),
]
ERRORS = AttributeError, TypeError, PyptoError


def assert_suggests(error, name):
    (line,) = (line for line in str(error.value).splitlines() if line.startswith("help: "))
    assert line.startswith("help: did you mean") and line.endswith(f"{name!r}?")


@pytest.mark.parametrize("path", MODULES)
def test_a_name_of_a_module(path):
    wrong, right = MODULES[path]
    with pytest.raises(AttributeError) as error:
        getattr(importlib.import_module(path), wrong)
    assert_suggests(error, right)
    with pytest.raises(ImportError) as error:
        exec(f"from {path} import {wrong}")
    assert_suggests(error, right)


@pytest.mark.parametrize(("right", "mistake"), MISTAKES)
def test_a_mistake_outside_and_inside_kernels(right, mistake):
    def body(x):
        mistake(x)

    with pytest.raises(ERRORS) as error:
        mistake(Tensor([4]))
    assert_suggests(error, right)
    for form in "jit", "recording":
        with pytest.raises(PyptoError) as error:
            run(form, body, torch.ones(4))
        assert_suggests(error, right)


def test_an_option_key_of_jit():
    @pypto.jit(pass_options={"cube_l1_reuse_settings": {}})
    def kernel(x: Tensor()):
        pass

    with pytest.raises(ValueError) as error:
        kernel(torch.ones(1))
    assert_suggests(error, "cube_l1_reuse_setting")


def test_every_keyword_of_every_operation_and_method():
    methods = inspect.getmembers(Tensor([4, 4]), inspect.ismethod)
    functions = [getattr(pypto, name) for name in ops.NAMES]
    for function in functions + [method for name, method in methods if name[0] != "_"]:
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                with pytest.raises(TypeError) as error:
                    function(**{name.upper() + "_": None})
                assert_suggests(error, name)
