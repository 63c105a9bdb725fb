"""Runs a lowered program, and compares its results with the model that it came from."""
