"""The jit form: a function's Python is rewritten, so that the trace sees what it reads and writes.

The attribute `pypto.frontend.jit` is the decorator, so import from this package by its full name.
"""
