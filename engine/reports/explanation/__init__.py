"""Why one node is where it is. Imports no torch."""
