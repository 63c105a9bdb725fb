"""All that knows coremltools: conversions, the trial, MIL passes, compile specs and saved packages."""
