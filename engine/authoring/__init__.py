"""Tools for rule authors: running examples, drafting rules, and generating the docs and the schemas."""
