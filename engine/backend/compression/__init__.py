"""Chooses a format for each learned weight, rounds it, and puts it into ExecuTorch's copy of the program."""
