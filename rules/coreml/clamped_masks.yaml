# yaml-language-server: $schema=../../schema/rules.schema.json
# Masks near float32's limit. They are clamped to float16's limit, and must then still act as they did.
format: 3
groups:
  SATURATING: [aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar, aten.mul, aten.where.self,
    aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther, aten.masked_fill, aten.full, aten.full_like,
    aten.new_full, aten.scaled_dot_product_attention]
  PRODUCTS_WITH_MASK: [aten.addmm, aten.baddbmm]
  # An entering mask can be clamped as the argument `self` of the first group, and as `other` of the second.
  MASK_AS_SELF: [MASK_SUMS, MASK_SCALINGS, MASK_RESHAPES, SOFTMAXES, COMPARISONS, aten.permute, aten.transpose, aten.t,
    aten.unsqueeze, aten.squeeze, aten.expand, aten.slice, aten.select, aten.repeat, aten.masked_fill, aten.where.self,
    aten.where.ScalarOther]
  MASK_AS_OTHER: [MASK_SUMS, aten.mul.Tensor, aten.where.self, aten.where.ScalarSelf]
  NEED_MASK_VALUE: [MASK_SUMS, PRODUCTS_WITH_MASK, COMPARISONS, aten.scaled_dot_product_attention]
let:
  meets_finite_mask: any(t.holds_finite_mask for t in tensors_used)
  # These are for boundary rules. In float16, a mask's own infinities cannot be told from those that it overflowed to.
  is_extreme_mask: value.dtype == 'float32' and holds_beyond(value, 1e38, MASK_CARRIERS) and not value.holds_finite_mask
  can_be_clamped: not holds(value, -inf, MASK_CARRIERS)
  enters_as_self: node.op in MASK_AS_SELF and value == argument(node, 'self')
  enters_as_other: node.op in MASK_AS_OTHER and value == argument(node, 'other')
  enters_attention: node.op == 'aten.scaled_dot_product_attention' and value == argument(node, 'attn_mask')
rules:
  - id: float32-extreme-constant
    summary: a constant near float32's limit becomes infinite in float16
    why: >-
      Masks are often filled with torch.finfo(torch.float32).min. Once that value becomes infinite, it gives NaN for a
      fully masked row and for 0 times the mask. coremltools keeps an op in float32 only for constants below 1e38.
    ops: [SATURATING, aten.maximum, CLAMPS, COMPARISONS]
    applies: {precision: fp16}
    cases:
      filled:
        ops: [SATURATING]
        let:
          has_extreme_operand: any(is_extreme(a) for a in [self, other, value, fill_value, attn_mask])
        when: result.dtype != 'float16' and has_extreme_operand and not meets_finite_mask
        reason: a constant near float32's limit is clamped to float16's limit, so that it stays finite
        # Each op has only some of these arguments, and `stock` ignores the others.
        convert: >-
          stock(self=saturate(self), other=saturate(other), value=saturate(value), fill_value=saturate(fill_value),
          attn_mask=saturate_masked_rows(attn_mask))
      floor:
        ops: [aten.maximum, CLAMPS]
        let:
          has_extreme_floor: any(is_extreme(t) and t.low <= -1e38 for t in args[:2])
        when: result.dtype == 'float32' and has_extreme_floor and not meets_finite_mask
        reason: a lower bound near float32's limit is raised to float16's limit, so that the result stays finite
        convert: stock(saturate(self), saturate(args[1]))
      compared:
        ops: [COMPARISONS]
        let:
          reads_clamped: any(not t.constant and holds_beyond(t, 1e38, MASK_CARRIERS) for t in inputs)
          with_large_constant: any(t.constant and static(t.peak) and t.peak > 65504 for t in [self, other])
        when: reads_clamped and with_large_constant and not meets_finite_mask
        reason: its operand may hold a constant that was clamped to float16's limit, which is compared as it was before
        convert: stock(unsaturate(self), unsaturate(other))
    verdict: repair
    assumes: {clamps_from: 65504, largest_float: 30000, finite: [query, key, value]}
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/35605d4f3695cb639dbc49785b83c5f9f4ddfe24"}]
    examples:
      - {call: "aten.softmax(aten.add(x, m), -1)", x: "f32[2,4]", m: "const f32[2,1] = [0.0, -3.4e38]", fires: filled}
      - {call: "aten.softmax(aten.masked_fill(x, m, -3.4e38), -1)", x: "f32[2,2]", m: [[true], [false]], fires: filled}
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

  - id: absorbed-scores
    summary: a mask near float32's limit absorbs the scores that are added to it, but not once it is clamped
    why: >-
      In torch, a fully masked row has equal entries, and its softmax is uniform. At float16's limit, a score of 16
      already changes the sum, and a score of -16 makes it infinite. A row of such scores gives NaN.
    ops: [MASK_SUMS, PRODUCTS_WITH_MASK, aten.scaled_dot_product_attention]
    applies: {precision: fp16}
    let:
      masks: "[t for t in ([self, other] if attn_mask is None else [attn_mask]) if holds_beyond(t, 1e38, MASK_CARRIERS)]"
      is_used_as_mask: any(n.op in MASK_USERS for n in downstream(node, MASK_CARRIERS + PRODUCTS_WITH_MASK))
      # A stored mask, such as a causal one, may leave an entry of each row open. The masked entries then do not count.
      opens_each_row: all(t.constant and t.low < 0 and not has_row_of(t, t.low) for t in masks)
      is_softmax_of_rows: all(n.op in SOFTMAXES and argument(n, 'dim') in [-1, result.rank - 1] for n in node.users)
      needs_absorbing: is_used_as_mask and alpha != 0 and not (opens_each_row and is_softmax_of_rows)
    when: len(masks) > 0 and result.dtype in ['float32', 'float64'] and not result.constant and not meets_finite_mask
    cases:
      mask-second:
        ops: [MASK_SUMS]
        when: not holds_beyond(self, 1e38, MASK_CARRIERS) and needs_absorbing
        convert: stock(absorbed(self, other), other)
      mask-first:
        ops: [MASK_SUMS]
        when: not holds_beyond(other, 1e38, MASK_CARRIERS) and needs_absorbing
        convert: stock(self, absorbed(other, self))
      two-masks:
        ops: [MASK_SUMS]
        when: len(masks) == 2 and needs_absorbing
        convert: stock(absorbed(self, other, is_mask_too=True), absorbed(other, self, is_mask_too=True))
      product:
        ops: [PRODUCTS_WITH_MASK]
        when: beta == 1 and needs_absorbing
        reason: its mask is added by an op of its own, so that it can absorb the scores
        replace: aten.matmul(args[1], args[2]) * alpha + self
        assumes: {clamps_from: 65504, largest_float: 30000, steps_fit: true}
      attention:
        ops: [aten.scaled_dot_product_attention]
        when: not opens_each_row
        convert: stock(query=absorbed_queries(query, attn_mask))
    verdict: repair
    reason: the scores are dropped where the mask is near float32's limit, so that a fully masked row stays uniform
    assumes: {clamps_from: 65504, largest_float: 30000, finite: [query, key, value]}
    evidence: [{grade: reproduced}]
    examples:
      - call: >-
          [aten.softmax(y, -1) for y in [aten.add(x, row), aten.add(row, x),
          aten.add(aten.masked_fill(x, m, -3.4e38), row)]]
        x: [[40.0, -30.0], [-20.0, -50.0]]
        row: const f32[2,1] = [0.0, -3.4e38]
        m: [[true, false], [false, false]]
        fires: [mask-second, mask-first, two-masks]
      - {call: "aten.scaled_dot_product_attention(q, q, q, row)", q: [[6.0], [-9.0]], row: "const f32[2,2] = [0.0, 0.0, -3.4e38, -3.4e38]", fires: attention}
      - {call: "aten.softmax(aten.addmm(row, q, aten.t(q)), -1)", q: [[6.0], [-9.0]], row: "const f32[2,1] = [0.0, -3.4e38]", fires: product}
      - call: >-
          [aten.softmax(aten.add(x, causal), -1), aten.softmax(aten.add(causal, x), -1),
          aten.softmax(aten.addmm(causal, x, x), -1), aten.scaled_dot_product_attention(x, x, x, causal),
          aten.sigmoid(aten.add(aten.masked_fill(x, m, -3.4e38), causal))]
        x: f32[2,2]
        causal: const f32[2,2] = [0.0, -3.4e38, 0.0, 0.0]
        m: [[true, false], [false, false]]
        fires: false
        near: [mask-second, mask-first, two-masks, product, attention]

  - id: extreme-mask-entering
    summary: a mask near float32's limit that was made outside Core ML becomes infinite when it enters a delegate
    scope: boundary
    ops: [MASK_AS_SELF, MASK_AS_OTHER, aten.scaled_dot_product_attention]
    applies: {precision: fp16}
    when: enters and value.is_computed and is_extreme_mask and can_be_clamped
    cases:
      first:
        ops: [MASK_AS_SELF]
        when: enters_as_self
        convert: stock(self=saturate_at_run_time(self))
      second:
        ops: [MASK_AS_OTHER]
        when: enters_as_other
        convert: stock(other=saturate_at_run_time(other))
      attention:
        ops: [aten.scaled_dot_product_attention]
        when: enters_attention
        convert: stock(attn_mask=saturate_at_run_time(attn_mask))
    verdict: repair
    reason: the mask `{value.name}` comes from outside the delegate, and is clamped to float16's limit
    assumes: {clamps_from: 65504, largest_float: 30000, finite: true}
    evidence: [{grade: reproduced}]
    examples:
      - call: &entering >-
          [[aten.softmax(mask, -1), aten.softmax(aten.add(x, mask), -1), aten.scaled_dot_product_attention(x, x, x, mask),
          aten.eq(mask, -inf), aten.softmax(aten.where(aten.gt(x, 0), mask, mask), -1)]
          for mask in [aten.index_put(y, [None, i], v)]]
        x: f32[2,2]
        y: f32[2,2]
        i: [0, 1]
        v: const f32[2,2] = [0.0, 0.0, -3.4e38, -3.4e38]
        fires: [first, second, attention]
      - {call: *entering, x: "f32[2,2]", y: "f32[2,2]", i: [0, 1], v: "const f32[2,2] = -100.0", fires: false, near: [first, second, attention]}

  - id: extreme-mask-on-cpu
    summary: a mask near float32's limit that was made on the CPU stays there, until it reaches an op that can clamp it
    why: A clamp would also change a mask's own -inf. The row's other entries would then tie with it.
    scope: boundary
    ops: [MASK_CARRIERS, NEED_MASK_VALUE, SOFTMAXES]
    applies: {precision: fp16}
    let:
      is_clamped: can_be_clamped and (enters_as_self or enters_as_other or enters_attention)
      is_read_as_mask: any(n.op in MASK_USERS + COMPARISONS for n in downstream(node, MASK_CARRIERS + PRODUCTS_WITH_MASK))
    when: enters and len(cpu_ops) > 0 and is_extreme_mask and not is_clamped and is_read_as_mask
    verdict: cpu
    reason: the mask `{value.name}` comes from the CPU, and float16 would make its finite values infinite
    evidence: [{grade: reproduced}]
    examples:
      - {call: &put "aten.softmax(aten.index_put(y, [None, i], v), -1)", y: "f32[2,2]", i: [0, 1], v: "const f32[2,2] = [0.0, 0.0, -3.4e38, -inf]"}
      - {call: "aten.softmax(aten.flip(aten.index_put(y, [None, i], v), [0]), -1)", y: "f32[2,2]", i: [0, 1], v: &rows "const f32[2,2] = [0.0, 0.0, -3.4e38, -3.4e38]"}
      - {call: *put, y: "f32[2,2]", i: [0, 1], v: *rows, fires: false}

  - id: clamped-mask-leaving
    summary: a clamped mask no longer absorbs scores, or equals float32's limit, in an op outside Core ML
    scope: boundary
    ops: [MASK_CARRIERS]
    applies: {precision: fp16}
    let:
      readers: "[user for user in value.users if user.op in cpu_ops]"
      needs_its_value: any(n.op in NEED_MASK_VALUE for user in readers for n in downstream(user, MASK_CARRIERS))
    when: read_on_cpu and holds_beyond(value, 1e38, MASK_CARRIERS) and not value.holds_finite_mask and needs_its_value
    verdict: cpu
    reason: an op outside Core ML needs the mask `{value.name}` at float32's limit, which float16 cannot hold
    evidence: [{grade: reproduced}]
    examples:
      # With these rules off, a sum of rank 6 runs on the CPU.
      - call: aten.softmax(aten.view(aten.add(aten.masked_fill(x, m, -3.4e38), scores), [2, 2]), -1)
        x: f32[2,2]
        m: [[true, true], [false, true]]
        scores: f32[1,1,1,1,2,2] = [1.0, 200.0, 2.0, 3.0]
        ignore: [merged-axes, merged-elementwise]
      - {call: "aten.lt(aten.masked_fill(x, m, -100.0), bytes)", x: "f32[2,2]", m: "bool[2,2]", bytes: "u8[2,2]", fires: false}
