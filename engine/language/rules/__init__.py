"""Rule files: their format, loading and compiling. Imports no torch; op schemas are passed in."""
