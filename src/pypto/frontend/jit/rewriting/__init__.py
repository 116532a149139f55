"""Finds the source of a function, and compiles it so that each step calls a hook."""
