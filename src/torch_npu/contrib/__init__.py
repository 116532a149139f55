"""Aids for porting. `transfer_to_npu` works by being imported."""
