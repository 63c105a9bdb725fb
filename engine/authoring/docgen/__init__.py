"""Writes the reference pages and the JSON Schemas from the rules and the language."""
