"""Everything that depends on coremltools: op conversion, MIL passes, compile specs and saved packages."""
