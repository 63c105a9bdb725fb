# yaml-language-server: $schema=../../schema/rules.schema.json
# Quantized weights and activations, and the targets that they need.
format: 3
rules:
  - id: quantization-before-ios17
    summary: MIL has quantize and dequantize ops only from iOS 17
    ops: [quantized_decomposed.quantize_per_tensor, quantized_decomposed.quantize_per_channel,
          quantized_decomposed.dequantize_per_tensor, quantized_decomposed.dequantize_per_channel]
    applies: {ios: "<17"}
    when: not input.constant
    verdict: cpu
    reason: quantized activations need iOS 17, and the target is iOS {ios}
    help: Use the ios17 pack or a later one, or do not specify a target.
    evidence: [{grade: reproduced}]
    examples:
      - call: &round-trip >-
          quantized_decomposed.dequantize_per_tensor(
          quantized_decomposed.quantize_per_tensor(x, 0.5, 0, -128, 127, 'int8'), 0.5, 0, -128, 127, 'int8')
        x: f32[4]
        target: 16
      - {call: *round-trip, x: "f32[4]", target: 17, fires: false}

  - id: compressed-weight-before-ios16
    summary: Core ML supports compressed weights only from iOS 16
    ops: [torchao.dequantize_affine, quantized_decomposed.dequantize_per_tensor, quantized_decomposed.dequantize_per_channel]
    applies: {ios: "<16"}
    when: input.constant
    verdict: cpu
    reason: 8-bit weights need iOS 16, and the target is iOS {ios}
    help: Use the ios16 pack or a later one, or do not specify a target.
    evidence: [{grade: reproduced}]
    examples:
      - call: &per-channel aten.linear(x, torchao.dequantize_affine(w, [1, 4], s, z, 'int8', -128, 127))
        x: f32[1,4]
        w: const i8[2,4]
        s: const f32[2,1] = 0.5
        z: const i8[2,1] = 0
      - {call: *per-channel, x: "f32[1,4]", w: "const i8[2,4]", s: "const f32[2,1] = 0.5", z: "const i8[2,1] = 0", target: 16, fires: false}

  - id: blockwise-weight-before-ios18
    summary: Core ML supports 4-bit weights and blockwise scales only from iOS 18
    ops: [torchao.dequantize_affine]
    applies: {ios: "<18"}
    let:
      # The length of a block along each axis that has several.
      lengths: "[length for length, size in zip(block_size, input.shape) if length != size]"
    when: lengths not in [[], [1]] or quant_max is not None and quant_max < 127
    verdict: cpu
    reason: weights in blocks of {block_size} with values up to {quant_max} need iOS 18, and the target is iOS {ios}
    help: Use the ios18 pack, or do not specify a target.
    evidence: [{grade: reproduced}]
    examples:
      - call: &blocks aten.linear(x, torchao.dequantize_affine(w, [1, 2], s, z, 'int8', -8, 7))
        x: f32[1,4]
        w: const i8[2,4]
        s: const f32[2,2] = 0.5
        z: const i8[2,2] = 0
        target: 17
      - {call: *blocks, x: "f32[1,4]", w: "const i8[2,4]", s: "const f32[2,2] = 0.5", z: "const i8[2,2] = 0", target: 18, fires: false}

  - id: palette-before-its-target
    summary: Core ML supports one palette for a weight from iOS 16, and several from iOS 18
    ops: [quant.dequantize_codebook]
    applies: {ios: "<18"}
    when: ios < 16 or codebook.numel > 2 ** nbits
    verdict: cpu
    reason: "{'several palettes for a weight need iOS 18' if ios >= 16 else 'palettes need iOS 16'}, and the target is iOS {ios}"
    help: Use the ios18 pack, or do not specify a target. Otherwise the weight is expanded.
    examples:
      - call: &palettes aten.linear(x, quant.dequantize_codebook(c, t, 1, [1, 2]))
        x: f32[1,2]
        c: const i32[2,2] = [0, 1, 1, 0]
        t: const f32[2,1,2,1]
        target: 17
      - {call: *palettes, x: "f32[1,2]", c: "const i32[2,2] = [0, 1, 1, 0]", t: "const f32[2,1,2,1]", target: 18, fires: false}
