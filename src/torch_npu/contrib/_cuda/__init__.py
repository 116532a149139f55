"""The parts of `transfer_to_npu`."""
