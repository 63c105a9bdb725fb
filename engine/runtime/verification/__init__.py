"""Compares a lowered program's values with eager PyTorch."""
