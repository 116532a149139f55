"""What a kernel calls: tensors, scalars, loops, operations and options."""
