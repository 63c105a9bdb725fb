# yaml-language-server: $schema=../../schema/rules.schema.json
# Dtypes on the Neural Engine.
format: 3
rules:
  - id: ane-float32
    summary: the Neural Engine does not compute in float32
    scope: mil
    ops: ["*"]
    when: any(t.dtype == 'float32' and not t.constant for t in inputs + results)
    let:
      is_half_cast: node.op == 'mil.cast' and 'float16' in [args[0].dtype, result.dtype]
    cases:
      arithmetic:
        when: not is_half_cast
        reason: it reads or produces a float32 tensor, which Apple says the Neural Engine does not support
      cast:
        applies: {chip: "<M4"}
        when: is_half_cast
        reason: it casts to or from float32, which a chip of the M1's generation rejected and an M4 accepted
        help: Give the model float16 inputs and outputs, and keep no op in float32.
    verdict: not_ane
    help: Lower at fp16. At fp16, an op stays in float32 when one of its constants is beyond 65,504.
    evidence:
      - grade: measured
        source: https://github.com/freedomtan/coreml_modelc_profling/blob/502bfb59f085b0bc489bfef208aa5bf7c324e929/without_compute_plan_2.csv
      - grade: documented
        source: https://github.com/apple/coreai-models/blob/86b363dca67cf276c1a5c96eea5e4b57e3a0643c/skills/skills/model-authoring/references/neural_engine_rules.md
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/plan_iso_cpune.tsv
        note: An M4 with macOS 27.0.1.
    examples:
      - {call: "aten.add(x, x)", x: "f32[4]", precision: fp32, fires: arithmetic}
      - {call: "mil.cast(x=x, dtype='fp16')", x: "f32[4]", fires: cast}
      - {call: "aten.add(x, x)", x: "f32[4]", fires: false, near: arithmetic}
      - {call: "mil.cast(x=x, dtype='fp16')", x: "f32[4]", chip: M4, fires: false, near: cast}

  - id: ane-int32
    summary: the Neural Engine does not compute on int32 tensors
    why: >-
      This was observed on cast, add, select, reshape, slice_by_index, gather and comparisons. Constant attributes do
      not count.
    scope: mil
    ops: ["*"]
    when: any(t.dtype == 'int32' and not t.constant for t in inputs + results)
    verdict: not_ane
    reason: it reads or produces an int32 tensor, which an M4 and an M5 Pro rejected
    help: Compute positions and masks in floating point, or before the model.
    evidence:
      - grade: measured
        source: https://github.com/FluidInference/mobius/blob/80e8c3b6b024b94a326de4ae754c5abfeec7ec6e/models/computer-use/cua-s1-forms/coreml/reports/ane-fallback.json
      - grade: measured
        source: https://github.com/FluidInference/mobius/blob/d3bb7d90c8f9d2b8f87bfaf77aff9bdfc5817b73/models/computer-use/gliclass-edge-apps/coreml/reports/coreml-L512-fallback.json
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/plan_iso_cpune.tsv
        note: An M4 with macOS 27.0.1.
    examples:
      - {call: "aten.add(i, i)", i: "i32[4]"}
      - {call: "aten.permute(x, [1, 0])", x: "f32[2,4]", fires: false}

  - id: ane-eligible-cast
    summary: an M4 accepted casts between float16 and float32 or a narrow integer
    scope: mil
    ops: [mil.cast]
    when: "'float16' in [x.dtype, result.dtype]"
    cases:
      wide:
        applies: {chip: ">=M4"}
        when: "'float32' in [x.dtype, result.dtype]"
      narrow: any(t.dtype in INTS and bits(t.dtype) <= 16 for t in [x, result])
    verdict: eligible
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/plan_iso_cpune.tsv
        note: An M4 with macOS 27.0.1.
    examples:
      - {call: "mil.cast(x=x, dtype='fp32')", x: "f16[4]", fires: wide}
      - {call: "mil.cast(x=x, dtype='int8')", x: "f16[4]", fires: narrow}
      - {call: "mil.cast(x=x, dtype='fp32')", x: "f16[4]", chip: M1, fires: false, near: wide}
      - {call: "mil.cast(x=x, dtype='int32')", x: "f16[4]", fires: false, near: narrow}

  - id: ane-eligible-quantization
    summary: an M4 accepted quantize and dequantize between float16 and 8 bits
    scope: mil
    ops: [mil.quantize, mil.dequantize]
    when: "'float16' in [input.dtype, result.dtype]"
    verdict: eligible
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/plan_iso_cpune.tsv
        note: An M4 with macOS 27.0.1.
    examples:
      - {call: "mil.quantize(input=x, scale=s, output_dtype='int8')", x: "f16[4]", s: "const f16[] = 0.5"}
      - {call: "mil.quantize(input=x, scale=s, output_dtype='int8')", x: "f32[4]", s: "const f32[] = 0.5", fires: false}

  - id: ane-eligible-narrow-integers
    summary: Apple allows 8-bit and 16-bit integer tensors, and an M4 accepted ops that change their shape
    scope: mil
    ops: [mil.squeeze, mil.expand_dims, mil.reshape, mil.transpose]
    when: x.dtype in ['int8', 'uint8', 'int16', 'uint16']
    verdict: eligible
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/plan_iso_cpune.tsv
        note: An M4 with macOS 27.0.1.
      - grade: documented
        source: https://github.com/apple/coreai-models/blob/86b363dca67cf276c1a5c96eea5e4b57e3a0643c/skills/skills/model-authoring/references/neural_engine_rules.md
    examples:
      - {call: "mil.squeeze(x=x)", x: "i16[1,4]"}
      - {call: "mil.squeeze(x=x)", x: "i32[1,4]", fires: false}
