"""Measures genswap beside its peers. See docs/benchmark.md."""
