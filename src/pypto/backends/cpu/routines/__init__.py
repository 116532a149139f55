"""Routines that all kernels share. Each is compiled when first needed, and cached."""
