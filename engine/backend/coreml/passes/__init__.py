"""Runs the MIL passes: the rules that guard them, and the check that none changes a result."""
