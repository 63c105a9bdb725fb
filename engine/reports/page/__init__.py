"""A plan as one HTML page. Imports no torch."""
