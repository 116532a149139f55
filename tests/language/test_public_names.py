"""What programs import."""

import importlib
import inspect
import operator

import pytest

import pypto

MODULES = {
    "pypto": """Tensor tensor Element element SymbolicScalar symbolic_scalar SymInt SatStatus jit
        function loop loop_unroll cond is_loop_begin is_loop_end view assemble atomic_add reshape
        clone unsqueeze min max ceildiv bytes_of from_torch platform options verify Function
        get_last_function get_current_function set_verify_golden_data pass_verify_print
        pass_verify_save DT_FP32 DYNAMIC RunMode matmul""",
    "pypto.frontend": "jit function dynamic",
    "pypto.frontend.parser.entry": "JitCallableWrapper",
    "pypto.runtime": """_device_init _device_fini _device_run_once_data_from_host
        _device_synchronize RunMode verify set_verify_golden_data""",
    "pypto._controller": """function loop loop_unroll cond is_loop_begin is_loop_end reset dump
        Controller _loop_range set_vec_tile_shapes get_cube_tile_shapes""",
    "pypto.operation": "view assemble reshape clone unsqueeze atomic_add min max op_wrapper",
    "pypto.converter": "from_torch _dtype_from _torch_dtype_from",
    "pypto.error": "PyptoError FeError",
    "pypto.experimental": "gather_in_ub set_operation_options",
    "pypto.pypto_impl": "Element LogTopFolder",
}


@pytest.mark.parametrize("path", MODULES)
def test_a_module_is_importable_and_an_attribute(path):
    module = importlib.import_module(path)
    assert module is pypto or operator.attrgetter(path.removeprefix("pypto."))(pypto) is module
    assert [name for name in MODULES[path].split() if not hasattr(module, name)] == []


def test_two_modules_share_their_names_with_classes():
    from pypto.symbolic_scalar import SymInt
    from pypto.tensor import Tensor

    assert pypto.tensor is Tensor and pypto.symbolic_scalar is pypto.SymbolicScalar
    assert SymInt is pypto.SymInt and pypto.jit is pypto.frontend.jit


def test_every_public_function_and_class_is_documented():
    public = {name: value for name, value in vars(pypto).items() if not name.startswith("_")}
    described = (x for x in public.items() if inspect.isfunction(x[1]) or inspect.isclass(x[1]))
    assert [name for name, value in described if not value.__doc__] == []


def test_a_loop_range_prints_its_bounds():
    bounds = pypto._controller._loop_range(11, 22, 2)
    assert str(bounds) == "LoopRange(11, 22, 2)"
    assert [x.concrete() for x in (bounds.begin(), bounds.end(), bounds.step())] == [11, 22, 2]
    assert str(pypto._controller._loop_range(5)) == "LoopRange(0, 5, 1)"
