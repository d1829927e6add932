"""Implements `./dev`: tool installation, test servers, the demo and the benchmarks."""
