"""The named algorithms that a node rule's `replace:` calls. Each builds an op's result from simpler ATen ops.

They are listed in ../functions.py, and their docstrings become the reference. When one is used is for its rule to say.
"""
