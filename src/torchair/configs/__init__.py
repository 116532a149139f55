"""An import path that programs use."""
