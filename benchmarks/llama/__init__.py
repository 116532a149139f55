"""Benchmarks of the Llama example, whose modules they import by name."""

from benchmarks.harness import loading

for _name in "forward", "checkpoint", "engine", "chat":
    loading.example(f"llama/{_name}")
