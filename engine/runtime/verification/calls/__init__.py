"""The calls that a program is verified on, and eager's results for them."""
