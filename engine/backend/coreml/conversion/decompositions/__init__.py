"""The named algorithms that a rule's `convert:` calls. Each builds an op's result from MIL ops.

They are listed in ../functions.py, and their docstrings become the reference. When one is used is for its rule to say.
"""
