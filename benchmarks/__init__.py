"""Efface's benchmarks. Each module here with a `run` function is a suite: see README.md."""
