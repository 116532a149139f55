"""Passes from the buffer IR to the buffer IR."""
