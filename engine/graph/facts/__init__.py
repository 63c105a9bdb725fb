"""What a condition may ask of an FX node, a partition or a MIL op."""
