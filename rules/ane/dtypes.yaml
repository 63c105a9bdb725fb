# yaml-language-server: $schema=../../schema/rules.schema.json
# Dtypes on the Neural Engine.
format: 1
rules:
  - id: ane-float32
    summary: the Neural Engine does not compute in float32
    scope: mil
    ops: ["*"]
    when: any(t.dtype == 'float32' and not t.constant for t in inputs + results)
    verdict: not_ane
    reason: it reads or makes a float32 tensor
    help: Lower at fp16. At fp16, an op stays in float32 when one of its constants is beyond 65,504.
    evidence:
      - grade: measured
        source: https://github.com/freedomtan/coreml_modelc_profling/blob/502bfb59f085b0bc489bfef208aa5bf7c324e929/without_compute_plan_2.csv
      - grade: documented
        source: https://github.com/apple/coreai-models/blob/86b363dca67cf276c1a5c96eea5e4b57e3a0643c/skills/skills/model-authoring/references/neural_engine_rules.md
    examples:
      - {call: "aten.add(x, x)", x: "f32[4]", precision: fp32}
      - {call: "aten.add(x, x)", x: "f32[4]", fires: false}

  - id: ane-int32
    summary: the Neural Engine does not compute on int32 tensors
    why: Seen on cast, add, select, reshape, slice_by_index, gather and comparisons. Constant attributes do not count.
    scope: mil
    ops: ["*"]
    when: any(t.dtype == 'int32' and not t.constant for t in inputs + results)
    verdict: not_ane
    reason: it reads or makes an int32 tensor
    help: Compute positions and masks in floating point, or before the model.
    evidence:
      - grade: measured
        source: https://github.com/FluidInference/mobius/blob/80e8c3b6b024b94a326de4ae754c5abfeec7ec6e/models/computer-use/cua-s1-forms/coreml/reports/ane-fallback.json
      - grade: measured
        source: https://github.com/FluidInference/mobius/blob/d3bb7d90c8f9d2b8f87bfaf77aff9bdfc5817b73/models/computer-use/gliclass-edge-apps/coreml/reports/coreml-L512-fallback.json
    examples:
      - {call: "aten.add(i, i)", i: "i32[4]"}
      - {call: "aten.permute(x, [1, 0])", x: "f32[2,4]", fires: false}
