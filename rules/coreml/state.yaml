# yaml-language-server: $schema=../../schema/rules.schema.json
# Buffers that the model writes. Here `cpu` means that the buffer stays in the ExecuTorch program.
format: 3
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
    summary: Core ML's state starts at zero, and cannot be given another initial value
    scope: state
    applies: {ios: ">=18"}
    when: in_one_partition and (buffer.low != 0 or buffer.high != 0)
    verdict: cpu
    reason: "`{buffer.name}` starts between {buffer.low} and {buffer.high}, and Core ML state starts at zero"
    help: Start the buffer at zero, as by storing the difference from its initial value, to save a copy on each call.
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
    help: >-
      Export a single method, so that the buffer can be Core ML state and every loader can run the file. To keep several
      methods, make the file with engine.to_executorch(edge), and load it with Python's Runtime or with the C++ Module
      and share_memory_arenas. Swift and the LLM runner cannot share a buffer between methods.
    evidence:
      - grade: documented
        source: https://github.com/pytorch/executorch/tree/cff6f4dd/backends/apple/coreml/runtime/delegate
        note: ETCoreMLModel.mm makes an MLState for each delegate, and nothing can pass one in.
    examples:
      - {call: "aten.mul(aten.add_(s, x), 2)", s: "state f32[32] = 0.0", x: "f32[32]", precision: fp16, methods: 2}
      - {call: "aten.mul(aten.add_(s, x), 2)", s: "state f32[32] = 0.0", x: "f32[32]", precision: fp16, fires: false}

  - id: state-from-dynamic-shape
    summary: MIL infers a dynamic shape for a static result of a dynamic tensor, and state accepts only its exact shape
    ops: ["*"]
    applies: {ios: ">=18"}
    let:
      built: stock()
    when: any(r.is_new_state and r.from_dynamic_shape for r in results)
    verdict: repair
    reason: its result is declared with the buffer's shape
    convert: >-
      [reshape(t, r.shape) if t is not None and static(r.shape) else t for t, r in zip(built, results)] if is_list(built)
      else reshape(built, result.shape)
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/19635"}]
    examples:
      - call: "[[aten.cos(y), aten.copy_(s, aten.split_with_sizes(y, [x.shape[0], 32])[1])][0] for y in [aten.cat([s, x])]]"
        s: state f32[32] = 0.0
        x: f32[2..9]
        precision: fp16
      - {call: "aten.mul(aten.add_(s, x), 2)", s: "state f32[32] = 0.0", x: "f32[32]", precision: fp16, fires: false}

  - id: static-tail-for-state
    summary: the converter gives the last few entries of a dynamic axis a dynamic size, which state cannot take
    why: state-from-dynamic-shape would repair only the final value. Repairing the slice keeps the ops after it static too.
    ops: [aten.slice]
    let:
      along: "[d == dim % self.rank for d in range(self.rank)]"
    when: >-
      not static(self.shape[dim]) and static(result.shape + [start, step]) and step == 1 and start is not None and start < 0
      and any(r.is_new_state for n in downstream(node, MOVES + ARITHMETIC) for r in n.results)
    verdict: repair
    reason: it is sliced by its static size, {result.shape[dim]}
    convert: >-
      mil.slice_by_size(x=self, begin=[self.shape[dim] + start if here else 0 for here in along], size=result.shape)
    examples:
      - call: "[[aten.cos(y), aten.copy_(s, aten.slice(y, 0, -32))][0] for y in [aten.cat([s, x])]]"
        s: state f32[32] = 0.0
        x: f32[2..9]
        precision: fp16
      - {call: "aten.slice(x, 0, -2)", x: "f32[4..9]", fires: false}
