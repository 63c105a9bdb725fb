format: 3
rules:
  - id: export-cache-write
    summary: the program writes a call's new keys and values into the cache, in place
    modules: [cache_write_outside_coreml]
    verdict: cpu
    reason: it writes only the new rows, where Core ML would return the whole cache on every call
