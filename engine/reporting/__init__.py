"""Plans, explanations and rules as text, JSON and HTML. Imports no torch."""
