"""OpenPTO's `torchair`: a `torch.compile` back end for the npu."""

from collections.abc import Callable
from typing import Any

from torch_npu import _compile, _missing
from torchair.configs.compiler_config import CompilerConfig

__all__ = ["CompilerConfig", "get_npu_backend"]


def get_npu_backend(
    *, compiler_config: CompilerConfig | None = None, custom_decompositions: object = None
) -> Callable[..., Any]:
    return _compile.backend


__getattr__ = _missing.attributes_of("torchair")
