# yaml-language-server: $schema=../../schema/rules.schema.json
# Attention in the forms that are reported to run on a device.
format: 3
groups:
  # A mask's -inf passes through these.
  MIL_MASK_MAKERS: [mil.add, mil.select, mil.cast, mil.identity, mil.reshape, mil.expand_dims, mil.squeeze, mil.tile,
    mil.transpose, mil.slice_by_index, mil.slice_by_size, mil.concat, mil.fill, mil.fill_like, mil.band_part]
rules:
  - id: fused-attention
    summary: the fused attention op is reported to fail on devices, where its pieces run
    scope: mil
    before: common::lower_complex_dialect_ops
    ops: [mil.scaled_dot_product_attention]
    let:
      # The queries are scaled first, so that the scores overflow no sooner than in the fused op.
      scores: mil.matmul(x=query * cast(query.shape[-1], 'float32') ** -0.5, y=cast(key, 'float32'), transpose_y=True)
      # No finite penalty is sure to outweigh the scores. At float16, infinite-mask replaces the -inf.
      bias: where(attn_mask, 0.0, -inf) if attn_mask.dtype == 'bool' else attn_mask
      masked: scores if attn_mask is None else scores + bias
    when: attn_mask is None or attn_mask.rank <= query.rank
    cases:
      float16:
        when: precision == 'fp16'
        reason: built from matmuls and a softmax, since the fused op is reported to crash or be wrong at float16
      dynamic-mask:
        when: attn_mask is not None and not attn_mask.constant and not static(attn_mask.shape + query.shape + key.shape)
        reason: built from matmuls and a softmax, since the fused op is reported not to load with a dynamic mask
    verdict: repair
    replace: mil.matmul(x=mil.softmax(x=masked, axis=-1), y=cast(value, 'float32'))
    assumes: {finite: [query, key, value], steps_fit: true}
    evidence:
      - {grade: reported, source: "https://github.com/FluidInference/mobius/pull/14", note: It crashes in BNNS.}
      - {grade: reported, source: "https://github.com/pytorch/executorch/pull/16144", note: It gives wrong values on iOS 26.}
      - grade: reported
        source: https://github.com/apple/coremltools/blob/e0e2f42b0b7c601958c0c2b53ce12c8a39023d00/coremltools/converters/mil/frontend/torch/test/test_torch_ops.py#L15529
        note: With a dynamic mask it is an expected failure in a test, which may be stale.
    examples:
      - call: aten.scaled_dot_product_attention(q, q, q, m)
        q: f32[1,2,2,4]
        m: [[true, false], [false, false]]
        precision: fp16
        fires: float16
      - {call: "aten.scaled_dot_product_attention(q, q, q, m)", q: "f32[1,2..9,4]", m: "f32[2..9,2..9]", fires: dynamic-mask}
      - call: mil.scaled_dot_product_attention(query=q, key=q, value=q, attn_mask=m)
        q: f16[1,2,4]
        m: [[true, false], [true, true]]
        precision: fp16
        fires: float16
      - {call: "mil.scaled_dot_product_attention(query=q, key=q, value=q)", q: "f32[1,2..9,4]", fires: false, near: [float16, dynamic-mask]}

  - id: infinite-mask
    summary: the Neural Engine is said to mishandle -inf in a softmax
    why: >-
      The source is about Core AI. The floor is set below each row's largest score and not at a fixed value, which a
      padding mask or a large score could undercut.
    scope: mil
    before: common::add_fp16_cast
    applies: {precision: fp16}
    let:
      below_top: x - mil.reduce_max(x=x, axes=[axis.value], keep_dims=True)
    when: x.rank > 0
    cases:
      added:
        match: mil.softmax(x=scores + mask)
        when: holds(mask, -inf, MIL_MASK_MAKERS) and not holds(scores, -inf, MIL_MASK_MAKERS)
      filled:
        match: mil.softmax(x=mil.select(cond=condition, a=first, b=second))
        when: >-
          any(t.known and t.value == -inf and not holds(other, -inf, MIL_MASK_MAKERS)
          for t, other in [[first, second], [second, first]])
    verdict: repair
    reason: its mask's -inf becomes 40,000 less than the largest score, since the Neural Engine is said to mishandle -inf
    replace: stock(x=mil.maximum(x=below_top, y=-40000.0))
    evidence:
      - grade: reported
        source: https://github.com/apple/coreai-models/blob/41cdfdb5acf346e8a82a5bc57949503cbbf7c42b/skills/skills/model-authoring/references/neural_engine_rules.md
    examples:
      - call: "[aten.softmax(aten.add(x, c), -1), aten.softmax(aten.masked_fill(x, m, -inf), -1)]"
        x: f32[2,2,2]
        c: const f32[2,2] = [0.0, -inf, 0.0, 0.0]
        m: [[false, true], [true, true]]
        fires: [added, filled]
      - {call: "[mil.softmax(x=t) for t in [x + c, mil.select(cond=m, a=c, b=x)]]", m: [true, false], x: "f32[2]", c: "const f32[2] = [0.0, -100.0]", fires: false, near: [added, filled]}

  - id: infinite-mask-entering
    summary: infinite-mask cannot see the -inf in a mask that was made before its delegate
    why: The mask keeps its values. Writing its -inf anew puts that constant into the delegate, where infinite-mask finds it.
    scope: boundary
    ops: [aten.add.Tensor, aten.scaled_dot_product_attention]
    applies: {precision: fp16}
    let:
      is_mask: >-
        value == node.args[3] if node.op == 'aten.scaled_dot_product_attention'
        else value == node.args[1] and any(user.op in SOFTMAXES for user in node.users)
    when: enters and value.is_computed and value.dtype in FLOATS and is_mask and holds(value, -inf, MASK_CARRIERS)
    verdict: repair
    reason: the mask `{value.name}` comes from outside the delegate and may hold -inf, which is marked for infinite-mask
    convert: >-
      stock(attn_mask=where(attn_mask == -inf, -inf, attn_mask)) if node.op == 'aten.scaled_dot_product_attention'
      else stock(other=where(other == -inf, -inf, other))
    examples:
      - call: &put "aten.softmax(aten.add(x, aten.index_put(y, [None, i], v)), -1)"
        x: f32[2,4]
        y: f32[2,4]
        i: [0, 2]
        v: const f32[2,2] = [0.0, -inf, 0.0, 0.0]
        precision: fp16
      - {call: *put, x: "f32[2,4]", y: "f32[2,4]", i: [0, 2], v: "const f32[2,2] = -100.0", precision: fp16, fires: false}
      - call: aten.scaled_dot_product_attention(x, x, x, aten.index_put(y, [None, i], v))
        x: f32[1,3,4]
        y: f32[3,3]
        i: [0, 2]
        v: const f32[3,2] = [0.0, -inf, 0.0, 0.0, 0.0, 0.0]
        precision: fp16
