"""Runs a lowered program: an edge program or a .pte, with its delegates."""
