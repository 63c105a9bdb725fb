"""The language of rule files: expressions, patterns of several ops, and the files themselves. Imports no torch."""
