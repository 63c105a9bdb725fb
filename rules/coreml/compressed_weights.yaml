# yaml-language-server: $schema=../../schema/rules.schema.json
# Weights that a model holds compressed, in the forms that would not convert or would be stored as floats.
format: 3
patterns:
  WIDENED_CODES: (widened := _to_copy(codes, ...))
  # A product with 8-bit codes, and then a scale for each output channel.
  SCALED_PRODUCT: (mm(x, _to_copy(t(codes) | permute(codes, [1, 0]), ...)) | linear(x, WIDENED_CODES)) * scales
let:
  are_weight_codes: >-
    codes.constant and codes.dtype == 'int8' and codes.rank == 2 and scales.constant and result.dtype in FLOATS
    and (widened is None or widened.dtype in FLOATS)
rules:
  - id: quantized-weight-forms
    summary: the converter of a quantized weight takes only matrices with blocks along rows, and signed 4 or 8 bits
    ops: [torchao.dequantize_affine]
    applies: {ios: ">=16"}
    when: >-
      all(t.constant for t in inputs) and input.dtype in ['int8', 'uint8'] and scale.dtype in FLOATS
      and (input.rank != 2 or block_size[0] != 1 or [quant_min, quant_max] not in [[-8, 7], [-128, 127]]
      or zero_point is not None and zero_point.dtype in FLOATS)
    verdict: repair
    reason: stored in 4 or 8 bits, with a scale for each block of {block_size}
    convert: dequantized(input, block_size, scale, zero_point)
    evidence: [{grade: reproduced}]
    examples:
      - call: aten.conv1d(x, torchao.dequantize_affine(w, [1, 2, 1], s, z, 'int8', -4, 3))
        x: f32[1,4,3]
        w: const i8[2,4,1] = [-4, 3, 1, 0, 2, -1, 3, -2]
        s: const f32[2,2,1] = [0.5, 0.25, 1.0, 0.125]
        z: const i8[2,2,1] = [0, 1, -2, 0]
      - call: aten.mm(x, torchao.dequantize_affine(w, [4, 1], s, None, 'int8'))
        x: f32[1,4]
        w: const i8[4,2] = [-100, 3, 1, 0, 20, -1, 3, 127]
        s: const f32[1,2] = [0.5, 0.25]
        target: 16
      - call: aten.linear(x, torchao.dequantize_affine(w, [1, 4], s, None, 'int8', -128, 127))
        x: f32[1,4]
        w: const i8[2,4]
        s: const f32[2,1] = 0.5
        fires: false

  - id: palette-forms
    summary: the converter of a palettized weight takes only matrices with palettes along one axis, and wraps 8-bit codes
    ops: [quant.dequantize_codebook]
    applies: {ios: ">=16"}
    when: >-
      codes.constant and codebook.constant and codebook.shape[-1] == 1 and codebook.rank == codes.rank + 2
      and all(size == -1 or count * size == whole for count, size, whole in zip(codebook.shape, block_size, codes.shape))
      and (codes.rank != 2 or min(codebook.shape[:2]) > 1 or nbits in [5, 7, 8] or ios < 18)
    verdict: repair
    reason: stored as codes of {nbits} bits with their palettes
    convert: palettized(codes, codebook)
    evidence: [{grade: reproduced}]
    examples:
      - call: aten.conv1d(x, quant.dequantize_codebook(c, t, 2, [1, 2, 1]))
        x: f32[1,2,3]
        c: const i32[2,2,1] = [0, 3, 1, 2]
        t: const f32[2,1,1,4,1]
      - call: aten.linear(x, quant.dequantize_codebook(c, t, 2, [-1, -1]))
        x: f32[1,3]
        c: const i32[2,3] = [0, 3, 1, 2, 2, 0]
        t: const f32[1,1,4,1]
        target: 16
      - {call: "aten.linear(x, quant.dequantize_codebook(c, t, 1, [1, 2]))", x: "f32[1,2]", c: "const i32[2,2] = 1", t: "const f32[2,1,2,1]", fires: false}

  - id: palette-codes-before-ios17
    summary: torchao widens a palette's codes before it looks them up, and MIL casts 8-bit integers only from iOS 17
    ops: [aten._to_copy]
    applies: {ios: "16"}
    when: self.constant and self.dtype in ['int8', 'uint8'] and any(user.op == 'quant.dequantize_codebook' for user in result.users)
    verdict: repair
    reason: the codes are widened at export, and then packed again
    replace: stored()
    evidence: [{grade: reproduced}]
    examples:
      - call: &widened aten.linear(x, quant.dequantize_codebook(aten._to_copy(c, dtype='int32'), t, 2, [-1, -1]))
        x: f32[1,3]
        c: const u8[2,3] = [0, 3, 1, 2, 2, 0]
        t: const f32[1,1,4,1]
      - {call: *widened, x: "f32[1,3]", c: "const u8[2,3] = 1", t: "const f32[1,1,4,1]", target: 17, fires: false}

  - id: product-with-compressed-weight
    summary: the converter of a matrix product transposes a constant for a linear op, which it cannot do to a compressed one
    ops: [aten.matmul, aten.mm]
    when: >-
      args[0].rank >= 2 and args[1].rank == 2 and args[1].constant
      and any(source.op in DECOMPRESSIONS for source in upstream(args[1], MOVES))
    verdict: repair
    reason: converted as a matmul, which leaves its compressed weight as it is stored
    convert: mil.matmul(x=args[0], y=args[1])
    examples:
      - call: "[[aten.matmul(x, y), aten.mm(x, aten.t(y))] for y in [torchao.dequantize_affine(w, [1, 2], s, None, 'int8', -8, 7)]]"
        x: f32[3,2]
        w: const i8[2,2] = [-4, 3, 1, 7]
        s: const f32[2,1] = [0.5, 0.25]
      - {call: "aten.mm(x, w)", x: "f32[3,2]", w: "const f32[2,2]", fires: false}

  - id: int8-weight-by-hand
    summary: coremltools folds the cast of an 8-bit weight, and so stores it as floats
    why: torchao's Int8WeightOnlyConfig computes this way. Its unscaled sums could also overflow float16.
    applies: {ios: ">=16"}
    let:
      weight: >-
        torchao.dequantize_affine(codes, [1, codes.shape[1]], stored(reshape(scales, [-1, 1])), None, 'int8', -128, 127,
        result.dtype)
    cases:
      scaled-after:
        match: SCALED_PRODUCT
        # The scaled weight is a new value, which float16 must hold.
        when: >-
          are_weight_codes and scales.shape[-1:] == codes.shape[:1] and scales.numel == codes.shape[0]
          and scales.rank <= x.rank and x.dtype == result.dtype
          and (precision == 'fp32' and result.dtype != 'float16' or 128 * scales.peak <= 65504)
        replace: aten.linear(x, weight)
      scaled-before:
        match: WIDENED_CODES * scales
        when: are_weight_codes and scales.shape == [codes.shape[0], 1]
        replace: weight
    verdict: repair
    reason: the weight stays in 8 bits, with a scale for each output channel
    examples:
      - call: >-
          [aten.mul(aten.mm(x, aten._to_copy(t, dtype='float32')), s) for t in [aten.t(w), aten.permute(w, [1, 0])]]
          + [aten.mul(aten.linear(x, aten._to_copy(w, dtype='float32')), s)]
        x: f32[3,4]
        w: &codes const i8[2,4] = [-100, 3, 1, 0, 20, -1, 3, 127]
        s: const f32[2] = [0.5, 0.25]
        fires: scaled-after
      - {call: "aten.linear(x, aten.mul(aten._to_copy(w, dtype='float32'), s))", x: "f32[3,4]", w: *codes, s: "const f32[2,1] = [0.5, 0.25]", fires: scaled-before}
      - call: "[aten.mul(aten.linear(x, aten._to_copy(w, dtype='float32')), s), aten.linear(x, aten.mul(aten._to_copy(w, dtype='float32'), r))]"
        x: f32[3,4]
        w: *codes
        s: const f32[3,1]
        r: const f32[4]
        fires: false
        near: [scaled-after, scaled-before]
      - call: aten.mul(aten.linear(x, aten._to_copy(w, dtype='float32')), s)
        x: f32[1,4] = 0.01
        w: *codes
        s: const f32[2] = [0.5, 2000.0]
        precision: fp16
        fires: false
        near: scaled-after
      - call: aten.mul(aten.linear(x, aten._to_copy(w, dtype='float32')), aten.div(s, 2))
        x: f32[3,4]
        w: *codes
        s: const f32[2] = [0.5, 0.25]
        precision: fp16
        fires: scaled-after

  - id: int8-weight-before-ios16
    summary: an 8-bit weight is stored as floats, since Core ML supports compressed weights only from iOS 16
    applies: {ios: "<16"}
    match: [SCALED_PRODUCT, WIDENED_CODES * scales]
    when: are_weight_codes
    verdict: warn
    help: Use the ios16 pack or a later one.
    examples:
      - {call: &by-hand "aten.mul(aten.linear(x, aten._to_copy(w, dtype='float32')), s)", x: "f32[3,4]", w: *codes, s: "const f32[2] = 0.5"}
      - {call: *by-hand, x: "f32[3,4]", w: *codes, s: "const f32[2] = 0.5", target: 16, fires: false}

  - id: packed-embedding
    summary: ExecuTorch's quantized embeddings have no converter, so they become a lookup in a compressed table
    ops: [quantized_decomposed.embedding_byte, quantized_decomposed.embedding_4bit, quantized_decomposed.embedding_2bit]
    applies: {ios: ">=16"}
    let:
      is_byte: node.op == 'quantized_decomposed.embedding_byte'
      is_4bit: node.op == 'quantized_decomposed.embedding_4bit'
      codes: >-
        weight if is_byte else stored(unpacked_codes(weight, 4 if is_4bit else 2, weight_quant_min, high_first=is_4bit))
      lowest: 0 if is_byte and weight.dtype == 'uint8' else -128
      groups: weight_scales.numel // weight.shape[0]
      table: >-
        torchao.dequantize_affine(codes, [1, result.shape[-1] // groups], weight_scales, weight_zero_points, codes.dtype,
        weight_quant_min, weight_quant_max, result.dtype)
      is_stored: all(t is None or t.constant for t in [weight, weight_scales, weight_zero_points])
      target_has_format: ios >= 18 or is_byte and groups == 1
      codes_fit_byte: lowest <= weight_quant_min <= weight_quant_max <= lowest + 255
    when: is_stored and (is_byte or weight.dtype == 'uint8') and target_has_format and codes_fit_byte
    verdict: repair
    reason: replaced with a lookup in a compressed table, since the quantized embedding has no converter
    replace: aten.embedding(table, indices)
    examples:
      - call: >-
          [quantized_decomposed.embedding_byte(w, s, None, -128, 127, i), quantized_decomposed.embedding_4bit(p, s, s, -8, 7, i),
          quantized_decomposed.embedding_2bit(p, s, None, -2, 1, i)]
        w: *codes
        p: const u8[2,2] = [27, 200, 255, 66]
        s: const f32[2,2] = [0.5, 0.25, 1.0, 2.0]
        i: [1, 0, 1]
      - {call: "quantized_decomposed.embedding_byte(w, s, None, -128, 127, i)", w: *codes, s: "f32[2,2]", i: [1], fires: false}
