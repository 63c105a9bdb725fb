"""The work on torch's FX graph: what rules may ask of it, how it is rewritten, and where each node goes."""
