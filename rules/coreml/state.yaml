# yaml-language-server: $schema=../../schema/rules.schema.json
# Buffers that the model writes. Here `cpu` means that the buffer stays in the ExecuTorch program.
format: 1
rules:
  - id: state-before-ios18
    summary: Core ML has state only from iOS 18
    scope: state
    applies: {ios: "<18"}
    when: in_one_partition
    verdict: cpu
    help: Use the ios18 pack to save a copy in and out on each call.
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/pull/5165"}]
    examples:
      - {call: "aten.mul(aten.add_(s, x), 2)", s: "state f32[4] = 0.0", x: "f32[4]"}
      - {call: "aten.mul(aten.add_(s, x), 2)", s: "state f32[4] = 0.0", x: "f32[4]", target: 18, fires: false}

  - id: state-dtype
    summary: Core ML's state is a float16 tensor
    scope: state
    applies: {ios: ">=18"}
    when: in_one_partition
    cases:
      not-float:
        when: buffer.dtype not in FLOATS
        reason: "`{buffer.name}` is {buffer.dtype}, and Core ML would store it as float16"
      full-precision:
        when: buffer.dtype in ['float32', 'float64'] and precision == 'fp32'
        reason: fp32 was asked for, and Core ML would store `{buffer.name}` as float16
      scalar:
        when: buffer.rank == 0
        reason: "`{buffer.name}` has rank 0"
    verdict: cpu
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.mul(aten.add_(s, i), 2)", s: "state i64[1] = 0", i: [4097], precision: fp16, fires: not-float}
      - {call: "aten.mul(aten.add_(s, x), 2)", s: "state f32[8] = 0.0", x: "f32[8]", fires: full-precision}
      - {call: "aten.mul(aten.add_(s, x), 2)", s: "state f32[] = 0.0", x: "f32[]", precision: fp16, fires: scalar}
      - {call: "aten.mul(aten.add_(s, x), 2)", s: "state f32[4] = 0.0", x: "f32[4]", precision: fp16, fires: false, near: [not-float, full-precision, scalar]}

  - id: state-initial-value
    summary: a buffer that the model writes does not start from its value in PyTorch
    why: Core ML's state starts at zero. ExecuTorch stores no initial value for such a buffer unless it is asked to.
    scope: state
    when: buffer.low != 0 or buffer.high != 0
    verdict: warn
    reason: "`{buffer.name}` starts between {buffer.low} and {buffer.high} in PyTorch, but Core ML state starts at zero"
    help: >-
      Store the difference from the initial value. Or keep the buffer in the program, with
      take_over_mutable_buffer=False, and save its value with InitializedMutableBufferPass.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.mul(aten.add_(s, x), 2)", s: "state f32[4] = 5.0", x: "f32[4]", precision: fp16}
      - {call: "aten.mul(aten.add_(s, x), 2)", s: "state f32[4] = 0.0", x: "f32[4]", precision: fp16, fires: false}

  - id: state-between-methods
    summary: each method's delegate has Core ML state of its own, so one never sees what another wrote
    scope: state
    when: in_other_methods and in_one_partition
    verdict: cpu
    reason: another method uses it, and Core ML state is never shared
    help: Make the file with engine.to_executorch(edge), and create the app's Module with share_memory_arenas.
    evidence:
      - grade: documented
        source: https://github.com/pytorch/executorch/tree/cff6f4dd/backends/apple/coreml/runtime/delegate
        note: ETCoreMLModel.mm makes an MLState for each delegate, and nothing can pass one in.
    examples:
      - {call: "aten.mul(aten.add_(s, x), 2)", s: "state f32[32] = 0.0", x: "f32[32]", precision: fp16, methods: 2}
      - {call: "aten.mul(aten.add_(s, x), 2)", s: "state f32[32] = 0.0", x: "f32[32]", precision: fp16, fires: false}
