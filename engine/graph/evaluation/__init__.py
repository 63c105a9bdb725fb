"""Runs an FX graph, or a part of one, in torch. This is the reference that the converted program must match."""
