"""What the benchmarks share: loading, timing by turns, the machine, tables and comparisons."""
