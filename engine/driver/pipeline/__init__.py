"""The stages of a lowering, which the partitioner, the API and every command read."""
