"""Turns what a trace reads from outside the kernel into checks that each launch makes."""
