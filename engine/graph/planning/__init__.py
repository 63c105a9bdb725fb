"""Verdicts, partitions and state, and the Plan that records them."""
