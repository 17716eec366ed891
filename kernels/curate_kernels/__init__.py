"""Compiled kernels behind curate. Internal: its names may change in any release."""

# How many values share a scale in NF4. It is here so that it can be had without Numba.
NF4_BLOCK = 64
