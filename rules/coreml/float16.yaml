# yaml-language-server: $schema=../../schema/rules.schema.json
# Models in float16, and float32 models computed in it.
format: 3
rules:
  - id: float16-operand
    summary: the converter mixes float32 constants with float16 operands
    why: >-
      Most converters write their constants as float32, and state is read as float32. The op is built in float32
      and its result is cast back. At fp16 precision coremltools then narrows the whole op, and the casts cancel.
    ops: ["*"]
    let:
      # The converters of these ops add no constants, and a compressed weight must reach them without a cast.
      adds_no_constants: >-
        node.op in ['aten.linear', 'aten.matmul', 'aten.mm', 'aten.bmm', 'aten.convolution', 'aten.conv1d',
        'aten.conv2d', 'aten.conv3d', 'aten.embedding', 'aten.view', 'aten.permute', 'aten.unsqueeze',
        'aten.squeeze', 'aten.slice', 'aten.select', 'aten.expand', 'aten.clone', 'aten.alias', 'aten.sym_size',
        'aten.split_with_sizes', 'aten.relu', 'aten.silu', 'aten._to_copy', 'torchao.dequantize_affine']
    when: >-
      any(t.dtype == 'float16' for t in tensors_used) and node.has_converter
      and (not adds_no_constants or any(t.is_state for t in inputs))
    verdict: repair
    reason: built in float32 and cast back, since the converter's constants are float32
    convert: stock()
    assumes: {steps_fit: true}
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/issues/2470"}]
    examples:
      - {call: "aten.var(x, [1], correction=1)", x: "f16[2,8]", precision: fp16}
      - {call: "aten.mm(x, x)", x: "f16[4,4]", precision: fp16, fires: false}

  - id: float16-input-before-ios16
    summary: a Core ML model takes float16 inputs only from iOS 16
    scope: boundary
    applies: {ios: "<16"}
    when: enters and value.dtype == 'float16'
    verdict: cpu
    reason: it reads `{value.name}`, which is float16, and iOS 15 cannot take that as an input
    help: Use the ios16 pack or a later one, or export the model in float32.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.relu(x)", x: "f16[4]"}
      - {call: "aten.relu(x)", x: "f16[4]", target: 16, fires: false}

  - id: log-floor
    summary: >-
      a lower bound below float16's smallest number is raised to that number, which changes the log of a zero input
    why: >-
      coremltools keeps a tiny constant from vanishing by making it 6e-8. The log10 of a floor of 1e-10, as in a log-mel
      front end, is then -7.2 and not -10. The log of the floor fits in float16, so it is precomputed and selected
      wherever the input is 0.
    applies: {precision: fp16}
    let:
      lowest: stored(stock(aten.scalar_tensor(floor.value)))
    when: >-
      result.dtype == 'float32' and not x.constant
      and floor is not None and floor.constant and floor.rank == 0 and 0 < floor.value < 3e-8
    cases:
      clamped:
        match: LOGARITHMS(CLAMPS(x, floor, ceiling) | CLAMPS(x, floor) | maximum(x, floor) | maximum(floor, x))
        when: ceiling is None or ceiling.constant and ceiling.low >= floor.value
        replace: aten.where(aten.le(x, 0), lowest, stock())
      added:
        match: LOGARITHMS(x + floor)
        replace: aten.where(aten.eq(x, 0), lowest, stock())
    verdict: repair
    reason: its floor of {floor.value} is below float16's range, so the floor's log is stored
    evidence: [{grade: reproduced}]
    examples:
      - {call: "[aten.log10(aten.clamp(x, 1e-10)), aten.log(aten.clamp_min(x, 1e-10))]", x: [0.0, -1.0, 0.5], fires: clamped}
      - {call: "[aten.log2(aten.maximum(x, c)), aten.log(aten.maximum(c, x))]", x: [0.0, 0.5], c: "const f32[] = 1.0e-12", fires: clamped}
      - {call: "aten.log(aten.add(x, 1e-9))", x: [0.0, 0.5], fires: added}
      - {call: "aten.log10(aten.clamp(x, 1e-5))", x: [0.0, 0.5], fires: false, near: clamped}
      - {call: "aten.log(aten.add(x, 1e-5))", x: [0.0, 0.5], fires: false, near: added}
