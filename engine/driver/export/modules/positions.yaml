format: 3
rules:
  - id: export-positions
    summary: masks, rotary angles and all else that is made from the positions are computed outside float16
    modules: [positions_outside_coreml]
    verdict: cpu
    reason: it depends on the positions alone, and float16 would round those from 2,048 and their angles much sooner
