"""Tells a conversion's faults apart from what compression costs."""
