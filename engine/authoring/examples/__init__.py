"""A rule's examples: their notation, the programs that they stand for, and running them."""
