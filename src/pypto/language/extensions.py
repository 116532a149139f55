"""What OpenPTO adds to the language. A kernel that uses any of it does not run on Ascend."""

import enum


class Extension(enum.Enum):
    """Each value names the extension for the user."""

    DYNAMIC_OPERAND = "an operand with a dynamic axis"
    RETURN = "a returned tensor"
    STRIDES = "an argument that is not contiguous"
    OPTIONAL_TENSOR = "an optional tensor"
    BATCH_AXES = "a shape that begins with `...`"
    ASSERTION = "an assertion about a run-time scalar"
    SCALAR_FLOAT = "float arithmetic on a scalar"
    FP64 = "arithmetic in FP64"
    TORCH_SPELLING = "an operation, a method or a keyword of PyTorch's"
