"""Tests a repair on programs that are generated from its own text, and shrinks a failure to a small example."""
