"""Runs the other packages in order: `pipeline` lowers a program, and `export` takes a checkpoint to a folder."""
