"""The expression language of rule files: a typed subset of Python, compiled to closures. Imports no torch."""
