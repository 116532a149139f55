"""Each module is a benchmark, run as `python -m benchmarks.NAME`. README.md lists them."""
