"""For those who write rules: running examples, drafting rules, and generating the docs and the schemas."""
