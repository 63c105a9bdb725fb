# yaml-language-server: $schema=../../schema/rules.schema.json
# Ops that the Neural Engine lacks, or may lack.
format: 3
rules:
  - id: ane-unsupported-op
    summary: Core ML's compute plan has listed this op as not supported on the Neural Engine
    scope: mil
    ops: [mil.acos, mil.asin, mil.atanh, mil.cosh, mil.sinh, mil.tan, mil.mod, mil.reduce_prod, mil.cumsum, mil.lstm,
          mil.gru, mil.rnn, mil.band_part, mil.one_hot, mil.random_normal, mil.sliding_windows, mil.logical_and]
    cases:
      function:
        ops: [mil.acos, mil.asin, mil.atanh, mil.cosh, mil.sinh, mil.tan, mil.mod, mil.reduce_prod]
        help: Write it with exp, log, floor, atan or a division, or compute it before or after the model.
      cumsum:
        ops: [mil.cumsum]
        reason: mil.cumsum was not supported on an M3 Max or an M4
        help: Write a short cumsum as a matmul with a triangular matrix of ones.
      recurrent:
        ops: [mil.lstm, mil.gru, mil.rnn]
        help: Unroll the layer into its linears and activations.
      construction:
        ops: [mil.band_part, mil.one_hot, mil.random_normal, mil.sliding_windows]
        help: >-
          Store a mask as a constant, pass noise or one-hot rows in as inputs, and extract windows with a convolution.
      logical-and:
        ops: [mil.logical_and]
        applies: {chip: "!=M4", os: "<27"}
        reason: mil.logical_and was not supported on an M5 Pro with macOS 26, though it was on an M4 with macOS 27
        help: Multiply masks as floats.
    verdict: not_ane
    reason: "{node.op} was not supported on an M4"
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/plan_iso_cpune.tsv
        note: An M4 with macOS 27.0.1.
      - grade: measured
        source: https://github.com/moorbrook/parakeet-rs/blob/1b8d177df05681bb892854cae6b530c4a53550fd/docs/asr/COMPUTE_PLAN.md
      - grade: measured
        source: https://github.com/chrishayuk/larql/blob/6ed97fc129f3fe61960e3969af2c5a265bfe51fd/bench/ane/ane1-s1-battery.json
    examples:
      - {call: "aten.cumsum(x, 1)", x: "f32[1,64]", fires: cumsum}
      - {call: "mil.tan(x=x)", x: "f16[4]", fires: function}
      - {call: "mil.rnn(x=x, initial_h=h, weight_ih=w, weight_hh=w)", x: "f16[3,1,2]", h: "f16[1,2]", w: "const f16[2,2]", fires: recurrent}
      - {call: "mil.band_part(x=x, upper=0)", x: "f16[4,4]", fires: construction}
      - {call: "mil.logical_and(x=m, y=m)", m: "bool[4]", chip: M5, fires: logical-and}
      - {call: "mil.reduce_sum(x=mil.atan(x=x))", x: "f16[1,64]", fires: false}
      - {call: "mil.logical_and(x=m, y=m)", m: "bool[4]", chip: M4, fires: false, near: logical-and}
      - {call: "mil.logical_and(x=m, y=m)", m: "bool[4]", chip: M5, os: 27, fires: false, near: logical-and}

  - id: ane-crop-resize-index
    summary: crop_resize needs uint16 box indices on the Neural Engine
    scope: mil
    ops: [mil.crop_resize]
    when: box_indices is not None and box_indices.dtype != 'uint16'
    verdict: not_ane
    reason: its box indices are {box_indices.dtype}, and an M4 required uint16
    help: Crop before the model.
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/ana/iso/crop_resize.mil
        note: An M4 with macOS 27.0.1.
    examples:
      - {call: "mil.crop_resize(x=x, boxes=b, box_indices=i)", x: "f16[1,2,4,4]", b: "f16[1,4]", i: "const i32[1] = 0"}
      - {call: "mil.crop_resize(x=x, boxes=b, box_indices=i)", x: "f16[1,2,4,4]", b: "f16[1,4]", i: "const u16[1] = 0", fires: false}

  - id: ane-scatter
    summary: an M4's Neural Engine has no scatter
    why: >-
      The M4's rejection messages for scatter and scatter_along_axis blame the op itself, not its int32 index.
      scatter_nd was not tried there.
    scope: mil
    ops: [mil.scatter, mil.scatter_nd, mil.scatter_along_axis]
    verdict: not_ane
    reason: scatters were not supported on an M4, and failed to compile through the private API on an M5
    help: Write to a slice if the positions are consecutive.
    evidence:
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/ana/iso/scatter.mil
        note: An M4 with macOS 27.0.1.
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/ana/iso/scatter_along_axis.mil
      - grade: measured
        source: https://github.com/jafreck/ironmill/blob/3bc32cd15baabc834cfe937821b1e1962c772d09/docs/design/ane-op-support-matrix.md
        note: Through the private API.
    examples:
      - {call: "aten.index_put(x, [i], v)", x: "f32[4]", i: [0, 2], v: "f32[2]"}
      - {call: "aten.slice_scatter(x, v, 0, 0, 2)", x: "f32[4]", v: "f32[2]", fires: false}

  - id: ane-sin
    summary: older Neural Engines have no sin
    scope: mil
    ops: [mil.sin]
    applies: {chip: "<=M2"}
    verdict: not_ane
    reason: sin was not supported on an M2; it was supported on an M4, and the chips in between were not measured
    help: Store the sines in a table, or compute them before the model.
    evidence:
      - grade: measured
        source: https://github.com/FluidInference/mobius/blob/eaf3610c076e9b225e13fba79a0ec4c3779ae9e6/models/tts/magpie/coreml/nanocodec_experiments/results/PHASE_A.md
        note: An M2 with macOS 26.5.
      - grade: measured
        source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/5cb462be36795a9c4feb26e8263ae4e453ae7653/data/03_compile/opdispatch/plan_iso_cpune.tsv
        note: An M4 with macOS 27.0.1.
    examples:
      - {call: "mil.sin(x=x)", x: "f16[4]"}
      - {call: "mil.sigmoid(x=x)", x: "f16[4]", fires: false}
      - {call: "mil.sin(x=x)", x: "f16[4]", chip: M4, fires: false}

  - id: ane-private-api-failure
    summary: this op failed to compile through the private API, which can differ from Core ML
    scope: mil
    ops: [mil.logical_or, mil.logical_xor, mil.non_zero, mil.reverse_sequence, mil.shape, mil.argsort,
          mil.random_bernoulli, mil.random_categorical, mil.cond, mil.while_loop, mil.cos]
    cases:
      any-chip: node.op != 'mil.cos'
      early-chips:
        ops: [mil.cos]
        applies: {chip: "<=M2"}
        reason: mil.cos failed to compile through the private API on chips up to the M2, which also lacks sin
    verdict: warn
    reason: "{node.op} failed to compile through the private API on an M5; Core ML's own verdict is not known"
    evidence:
      - grade: measured
        source: https://github.com/jafreck/ironmill/blob/3bc32cd15baabc834cfe937821b1e1962c772d09/docs/design/ane-op-support-matrix.md
      - grade: measured
        source: https://github.com/sbryngelson/ane-guide/blob/9eb1afe95cdc766d7bec4d1d02d4918ef6268ece/appendices/a-op-device-matrix.md
    examples:
      - {call: "mil.logical_or(x=m, y=m)", m: "bool[4]", fires: any-chip}
      - {call: "mil.cos(x=x)", x: "f16[4]", fires: early-chips}
      - {call: "mil.cos(x=x)", x: "f16[4]", chip: M3, fires: false, near: [any-chip, early-chips]}

  - id: ane-seen-on-cpu
    summary: >-
      Core ML placed this op on the CPU in every report found, though no report says that the Neural Engine cannot run
      it
    scope: mil
    ops: [mil.reduce_argmax, mil.topk]
    when: node.op == 'mil.reduce_argmax' or len(results) > 1 and (len(results[1].users) > 0 or results[1].is_output)
    verdict: warn
    evidence:
      - grade: measured
        source: https://github.com/john-rocky/CoreML-LLM/blob/72178c6ada289b8e151a61d08e7bbc7e53025e05/docs/EXPERIMENTS.md
      - grade: measured
        source: https://github.com/roboflow/rf-detr/pull/1495
    examples:
      - {call: "aten.topk(x, 2)", x: "f32[8]"}
      - {call: "aten.topk(x, 2)[0]", x: "f32[8]", fires: false}
