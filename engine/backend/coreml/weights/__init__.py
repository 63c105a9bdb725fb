"""Compressed weights in MIL: building them, listing them, and the backend's own quantizer."""
