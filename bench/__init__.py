"""Benchmarks and the soak test. Linux only: run `python -m bench --help`."""
