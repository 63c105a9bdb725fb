"""Converts one op to MIL: a rule's `convert:`, its helpers, and the trial conversion."""
