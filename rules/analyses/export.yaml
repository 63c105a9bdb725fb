# yaml-language-server: $schema=../../schema/rules.schema.json
# Ops that `engine export` looks for in a traced decoder.
format: 3
groups:
  # These write a call's new keys and values into the cache outside Core ML, where ExecuTorch does so in place.
  CACHE_ROW_WRITES: [aten.index_put_]
