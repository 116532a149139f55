"""An import path that programs use."""

from pypto.compat.options import (
    get_conv_tile_shapes,
    get_cube_tile_shapes,
    get_vec_tile_shapes,
    set_conv_tile_shapes,
    set_cube_tile_shapes,
    set_matrix_size,
    set_vec_tile_shapes,
)
from pypto.error import unknown_names
from pypto.frontend.recording.function import Controller, dump, function, reset
from pypto.language.control import LoopRange as _loop_range
from pypto.language.control import cond, is_loop_begin, is_loop_end, loop, loop_unroll

__all__ = [
    "Controller", "_loop_range", "cond", "dump", "function", "get_conv_tile_shapes",
    "get_cube_tile_shapes", "get_vec_tile_shapes", "is_loop_begin", "is_loop_end", "loop",
    "loop_unroll", "reset", "set_conv_tile_shapes", "set_cube_tile_shapes", "set_matrix_size",
    "set_vec_tile_shapes",
]  # fmt: skip
__getattr__ = unknown_names(__name__)
