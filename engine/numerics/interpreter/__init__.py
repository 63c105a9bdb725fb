"""A reference interpreter for MIL programs, and its kernels."""
