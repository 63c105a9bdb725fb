"""Shared numerics: comparing results, perturbing a run, generating inputs, and all thresholds."""
