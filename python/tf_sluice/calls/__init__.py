"""Cuts the fixed cost of calling a function whose control flow runs on Sluice's kernels."""
