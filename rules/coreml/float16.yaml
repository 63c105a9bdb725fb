# yaml-language-server: $schema=../../schema/rules.schema.json
# Models in float16, and float32 models computed in it.
format: 2
groups:
  LOGARITHMS: [aten.log, aten.log2, aten.log10]
  CLAMPS: [aten.clamp, aten.clip, aten.clamp_min]
  SATURATING: [aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar, aten.mul, aten.where.self,
    aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther, aten.masked_fill, aten.full, aten.full_like,
    aten.new_full, aten.scaled_dot_product_attention]
  # A mask's fill passes through these.
  MASK_CARRIERS: [MOVES, CLAMPS, aten.add, aten.sub, aten.mul, aten.where, aten.masked_fill, aten.full, aten.full_like,
    aten.new_full, aten.scalar_tensor, aten.maximum, aten.minimum, aten.amax, aten.amin, aten.max, aten.min, aten.triu,
    aten.tril, aten.slice_scatter, aten.index, aten.gather, aten.topk, aten.sort]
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

  - id: float32-extreme-constant
    summary: a constant near float32's limit becomes infinite in float16
    why: >-
      Masks are often filled with torch.finfo(torch.float32).min. Once that value becomes infinite, it gives NaN for a
      fully masked row and for 0 times the mask. coremltools keeps an op in float32 only for constants below 1e38.
    ops: [SATURATING, aten.maximum, CLAMPS, COMPARISONS]
    applies: {precision: fp16}
    let:
      is_extreme: >-
        any(is_tensor(t) and t.constant and t.dtype == 'float32' and static(t.peak) and t.peak >= 1e38
        for t in [self, other, value, attn_mask])
      # Whether the operand may hold a value that this rule has clamped.
      reads_clamped: any(not t.constant and holds_beyond(t, 1e38, MASK_CARRIERS) for t in inputs)
    cases:
      filled:
        ops: [SATURATING]
        let:
          # A clamped mask can lose to a large score. Attention needs it only in a row that is masked out entirely.
          is_open_row: mil.reduce_max(x=attn_mask, axes=[-1], keep_dims=True) > -65504.0
          clamped_mask: >-
            where(is_open_row, mil.minimum(x=attn_mask, y=65504.0), saturate(attn_mask))
            if attn_mask is not None and attn_mask.constant and attn_mask.dtype == 'float32' else attn_mask
        when: >-
          is_extreme or result.dtype != 'float16'
          and any(is_float(a) and static(a) and 1e38 <= abs(a) < inf for a in [self, other, value, fill_value])
        reason: a constant near float32's limit is clamped to float16's limit, so that it stays finite
        convert: >-
          stock(self=saturate(self), other=saturate(other), value=saturate(value), fill_value=saturate(fill_value),
          attn_mask=clamped_mask)
      floor:
        ops: [aten.maximum, CLAMPS]
        when: >-
          result.dtype == 'float32'
          and any(t is not None and t.constant and static(t.low) and -inf < t.low <= -1e38 for t in [self, other, args[1]])
        reason: a lower bound near float32's limit is raised to float16's limit, so that the result stays finite
        convert: stock(saturate(self), saturate(args[1]))
      compared:
        ops: [COMPARISONS]
        when: reads_clamped and any(t.constant and static(t.peak) and t.peak > 65504 for t in [self, other])
        let:
          restored: >-
            [where(t < -65000, mil.minimum(x=t, y=-3.4028234e38), where(t > 65000, mil.maximum(x=t, y=3.4028234e38), t))
            if is_tensor(t) and t.dtype in FLOATS and not t.constant else t for t in [self, other]]
        reason: its operand may hold a constant that was clamped to float16's limit, which is compared as it was before
        convert: stock(restored[0], restored[1])
    verdict: repair
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/35605d4f3695cb639dbc49785b83c5f9f4ddfe24"}]
    examples:
      - {call: "aten.softmax(aten.add(x, m), -1)", x: "f32[2,4]", m: "const f32[2,1] = [0.0, -3.4e38]", fires: filled}
      - call: >-
          [aten.softmax(y, -1) for y in [aten.where(aten.gt(x, 0), x, m), aten.where(aten.gt(x, 0), -3.4e38, x),
          aten.where(aten.gt(x, 0), x, -3.4e38), aten.maximum(x, m), aten.scaled_dot_product_attention(x, x, x, m)]]
        x: f32[1,2,2]
        m: const f32[2,2] = [0.0, -3.4e38, 0.0, 0.0]
        fires: [filled, floor]
      - call: aten.scaled_dot_product_attention(q, k, k, m)
        q: [[200.0]]
        k: [[-200.0], [200.0]]
        m: const f32[1,2] = [0.0, -3.4e38]
        fires: filled
      - call: >-
          [[aten.eq(y, -3.4028234e38), aten.gt(y, -1e9), aten.softmax(aten.clamp(aten.add(y, y), -3.4028234e38), -1)]
          for y in [aten.masked_fill(x, m, -3.4028234e38)]]
        x: f32[2,2]
        m: [[true, true], [false, true]]
        fires: [filled, floor, compared]
      - call: "[aten.gt(aten.clamp(aten.add(x, m), -1000.0), -1e9)]"
        x: f32[2,4]
        m: const f32[2,1] = [0.0, -100.0]
        fires: false
        near: [filled, floor, compared]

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
