"""What a MIL program means: a reference interpreter and its kernels."""
