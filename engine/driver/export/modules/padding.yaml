format: 3
rules:
  - id: export-padding
    summary: an input of any length is padded before it enters Core ML, so that all shapes there are fixed
    modules: [padding_outside_coreml]
    verdict: cpu
    reason: it pads the input to a fixed length, since a range of sizes would keep the delegate off the Neural Engine
