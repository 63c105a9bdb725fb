# yaml-language-server: $schema=../../schema/rules.schema.json
# Which gathers are eligible, depending on the dtype of their index.
format: 3
rules:
  - id: ane-gather-signed-index
    summary: a gather is not eligible when its index is signed
    why: coremltools narrows an index computed at run time to 16 bits, unless the axis is longer than 32,767.
    scope: mil
    ops: [mil.gather]
    when: indices.dtype == 'int32' or indices.dtype == 'int16' and not indices.constant
    verdict: not_ane
    reason: its index is {indices.dtype}, which an M4 and an M5 Pro rejected; uint16 was eligible
    help: Look embeddings up before the model. One gather at the start costs only one switch between devices.
    evidence:
      - grade: measured
        source: https://github.com/FluidInference/mobius/blob/80e8c3b6b024b94a326de4ae754c5abfeec7ec6e/models/computer-use/cua-s1-forms/coreml/reports/ane-fallback.json
      - grade: measured
        source: https://github.com/FluidInference/mobius/blob/d3bb7d90c8f9d2b8f87bfaf77aff9bdfc5817b73/models/computer-use/gliclass-edge-apps/coreml/reports/coreml-L512-fallback.json
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/ana/iso/gather_dyn.mil
    examples:
      - {call: "mil.gather(x=x, indices=i)", x: "f16[8,2]", i: "i16[3]"}
      - {call: "mil.gather(x=x, indices=i)", x: "f16[8,2]", i: "u16[3]", fires: false}

  - id: ane-gather-unsigned-index
    summary: a gather with a uint16 index computed at run time ran on the Neural Engine of an M5 Pro
    scope: mil
    ops: [mil.gather]
    when: x.dtype == 'float16' and indices.dtype == 'uint16' and not indices.constant
    verdict: eligible
    evidence:
      - grade: measured
        source: https://github.com/FluidInference/mobius/blob/e9cc862e481a138fb68d62da0d24d565d86ce47d/models/computer-use/cua-s1-forms/coreml/reports/ane-gather-profile.json
    examples:
      - {call: "mil.gather(x=x, indices=i)", x: "f16[8,2]", i: "u16[3]"}
      - {call: "mil.gather(x=x, indices=i)", x: "f16[8,2]", i: "i16[3]", fires: false}

  - id: ane-gather-short-index
    summary: a gather with a constant index of at most 9 entries was eligible on one iPhone 15 Pro
    scope: mil
    ops: [mil.gather]
    when: indices.dtype == 'uint16' and indices.constant and indices.numel <= 9
    verdict: eligible
    evidence:
      - grade: reported
        source: ExecuTorch issue "Simple indexing prevents ios18.gather from being schedule-able on the ANE"
    examples:
      - {call: "aten.index(x, [None, i])", x: "f32[2,20]", i: "const i64[9]"}
      - {call: "aten.index(x, [None, i])", x: "f32[2,20]", i: "const i64[10]", fires: false}

  - id: ane-gather-stored-index
    summary: an M4 accepted gathers whose 16 and 32 constant indices were in the weight file
    scope: mil
    ops: [mil.gather]
    applies: {chip: ">=M4", os: ">=27"}
    when: indices.dtype == 'uint16' and indices.constant and indices.numel > 9
    verdict: eligible
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/ana/iso/gather_w.mil
        note: An M4 with macOS 27.0.1.
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/ana/iso/gather_c.mil
    examples:
      - {call: "mil.gather(x=x, indices=i)", x: "f16[8,2]", i: "const u16[16]"}
      - {call: "mil.gather(x=x, indices=i)", x: "f16[8,2]", i: "const u16[16]", chip: A17 Pro, fires: false}
      - {call: "mil.gather(x=x, indices=i)", x: "f16[8,2]", i: "const u16[16]", os: macOS 15, fires: false}

  - id: ane-gather-by-element
    summary: an M4 accepted gather_nd and gather_along_axis with a 16-bit index
    scope: mil
    ops: [mil.gather_nd, mil.gather_along_axis]
    applies: {chip: ">=M4"}
    when: x.dtype == 'float16' and indices.dtype in ['int16', 'uint16']
    verdict: eligible
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/ana/iso/gather_nd.mil
        note: An M4 with macOS 27.0.1.
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/ana/iso/gather_along_axis.mil
    examples:
      - {call: "mil.gather_along_axis(x=x, indices=i)", x: "f16[8]", i: "i16[3]"}
      - {call: "mil.gather_along_axis(x=x, indices=i)", x: "f16[8]", i: "i32[3]", fires: false}
