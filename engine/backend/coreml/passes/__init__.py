"""Runs the MIL passes: the rules that guard them, and the validation that none changes a result."""
