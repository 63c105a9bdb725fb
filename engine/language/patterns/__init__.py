"""Patterns of several ops, written as expressions. One matcher serves FX and MIL. Imports no torch."""
