"""`torch.npu`: the device's counterpart of `torch.cuda`."""

# ruff: noqa: F401, F403
from torch_npu import _missing
from torch_npu._device.registration import initialize as _lazy_init
from torch_npu.npu import amp
from torch_npu.npu.amp import get_autocast_dtype, is_autocast_enabled
from torch_npu.npu.devices import *
from torch_npu.npu.devices import _is_in_bad_fork
from torch_npu.npu.graphs import *
from torch_npu.npu.memory import *
from torch_npu.npu.random import *
from torch_npu.npu.streams import *
from torch_npu.npu.tensor_types import *

init = _lazy_init
__getattr__ = _missing.attributes_of("torch.npu")
