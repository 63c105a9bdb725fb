# yaml-language-server: $schema=../../schema/rules.schema.json
# Matrix products and attention.
format: 3
rules:
  - id: matmul-vector
    summary: the converters of products mishandle an operand of rank 1
    ops: [aten.matmul, aten.linear]
    when: >-
      min(self.rank, other.rank) == 1 if node.op == 'aten.matmul'
      else weight.rank == 1 or bias is not None and bias.shape != weight.shape[:1]
    verdict: decompose
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/9d9de1aebd4f082fb9e7076c9799a1b5f29ba5e4"}]
    examples:
      - {call: "aten.matmul(x, v)", x: "f32[2,3,5]", v: "f32[5]"}
      - {call: "aten.matmul(v, x)", x: "f32[3,5,2]", v: "f32[5]"}
      - {call: "aten.matmul(x, v)", x: "f32[2,3,5]", v: "f32[5,1]", fires: false}

  - id: scaled-product
    summary: the converters of addmm and baddbmm fail when alpha or beta has another dtype than the matrices
    ops: [aten.addmm, aten.baddbmm]
    let:
      factor: cast(alpha, result.dtype)
      # A factor below 1 comes first, since the product may be beyond float16 without it.
      scaled: mil.matmul(x=args[1] * factor, y=args[2]) if 0 < abs(alpha) < 1 else mil.matmul(x=args[1], y=args[2]) * factor
      product: fill(result.shape, 0, result.dtype) if alpha == 0 and static(result.shape) else scaled
    when: alpha != 1 or beta != 1
    verdict: repair
    reason: converted as a product and a sum, since the stock converter fails on this alpha or beta
    convert: product if beta == 0 else product + self * cast(beta, result.dtype)
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/11689"}]
    examples:
      - {call: "aten.addmm(c, a, b, beta=2)", c: "f32[2,4]", a: "f32[2,3]", b: "f32[3,4]"}
      - {call: "aten.addmm(c, a, a, alpha=0.125)", c: [[1.0]], a: [[400.0]], precision: fp16}
      - {call: "aten.addmm(c, a, b)", c: "f32[2,4]", a: "f32[2,3]", b: "f32[3,4]", fires: false}

  - id: einsum-equation
    summary: the converter of einsum handles two operands with an explicit result and no ellipsis
    ops: [aten.einsum]
    when: "'...' in equation or '->' not in equation or len(tensors) != 2 or result.rank == 0"
    verdict: decompose
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/82c89a8ba56f6f0bb8da7a6ad999337ebcadb66a"}]
    examples:
      - {call: "aten.einsum('...ik,...jk->...ij', [x, y])", x: "f32[2,3,4,5]", y: "f32[2,3,6,5]"}
      - {call: "aten.einsum('bik,bjk->bij', [x, y])", x: "f32[2,4,5]", y: "f32[2,6,5]", fires: false}

  - id: attention-grouped-queries
    summary: the converter of attention ignores enable_gqa
    ops: [aten.scaled_dot_product_attention]
    let:
      heads: query.shape[-3]
    when: enable_gqa and any(t.shape[-3] != heads for t in [key, value])
    verdict: repair
    reason: "{key.shape[-3]} key heads are repeated to match {heads} query heads"
    convert: stock(key=repeat_heads(key, heads), value=repeat_heads(value, heads))
    assumes: {finite: [query, key, value]}
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/pull/2855"}]
    examples:
      - {call: "aten.scaled_dot_product_attention(q, k, k, enable_gqa=True)", q: "f32[1,4,3,8]", k: "f32[1,2,3,8]"}
      - {call: "aten.scaled_dot_product_attention(q, k, k, enable_gqa=True)", q: "f32[1,1,2..8,3,4]", k: "f32[1,1,1,3,4]"}
      - {call: "aten.scaled_dot_product_attention(q, q, q, enable_gqa=True)", q: "f32[1,4,3,8]", fires: false}

  - id: attention-hidden-rows
    summary: torch gives zeros for a query that its mask lets see no key, and Core ML gives NaN or an average
    why: Left padding makes such rows. A NaN in them reaches the real tokens in the next layer.
    ops: [aten.scaled_dot_product_attention]
    let:
      is_bool: attn_mask.dtype == 'bool'
      highest: mil.reduce_max(x=cast(attn_mask, 'float32'), axes=[-1], keep_dims=True)
      sees: highest > (0 if is_bool else -inf)
      # A comparison opens a row of bools, since the Neural Engine has no logical_or.
      opened: cast(attn_mask, 'float32') >= highest if is_bool else where(sees, attn_mask, 0.0)
    when: attn_mask is not None and attn_mask.rank <= query.rank and has_row_of(attn_mask, False if is_bool else -inf)
    verdict: repair
    reason: a query that sees no key is given zeros, as in torch
    convert: stock(attn_mask=opened) * cast(sees, 'float32')
    assumes: {finite: [query, key, value]}
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.scaled_dot_product_attention(q, q, q, m)", q: "f32[1,2,2,4]", m: [[true, false], [false, false]]}
      - call: aten.scaled_dot_product_attention(q, q, q, m)
        q: f32[1,2,2,4]
        m: f32[2,2] = [-inf, -inf, -inf, 0.5]
        target: 16
        precision: fp16
      - {call: "aten.scaled_dot_product_attention(q, q, q, m)", q: "f32[1,2,4]", m: "const f32[2,2] = [0.0, -inf, 0.0, 0.0]", fires: false}

  - id: attention-finite-mask
    summary: where the converter builds attention from its pieces, it masks with -30,000, which large scores outweigh
    ops: [aten.scaled_dot_product_attention]
    let:
      triangle: mil.band_part(x=fill([query.shape[-2], key.shape[-2]], True, 'bool'), lower=-1, upper=0)
    when: (ios < 18 or scale is not None) and (is_causal or attn_mask is not None and attn_mask.dtype == 'bool')
    verdict: repair
    reason: its mask is added as -inf, and not as the converter's -30,000
    convert: stock(attn_mask=where(triangle if is_causal else attn_mask, 0.0, -inf), is_causal=False)
    assumes: {finite: [query, key, value]}
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.scaled_dot_product_attention(q, q, q, None, 0.0, True, scale=1.0)", q: [[[200.0], [900.0]]]}
      - {call: "aten.scaled_dot_product_attention(q, q, q, m, scale=1.0)", q: "f32[1,2,4]", m: "f32[2,2]", fires: false}

  - id: attention-operands
    summary: attention converts wrongly with these operands
    ops: [aten.scaled_dot_product_attention]
    cases:
      stored:
        when: attn_mask is not None and not attn_mask.constant and all(t.constant for t in [query, key, value])
        reason: attention over constant tensors would be folded to a constant without its mask
      layout:
        when: >-
          key.rank != query.rank or value.rank != query.rank
          or attn_mask is not None and (attn_mask.rank < 2 or attn_mask.rank > query.rank)
        reason: the converter needs query, key and value of one rank, and a mask from rank 2 up to theirs
    verdict: decompose
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/737e2e33a4ef7dca8fde71e06beaf4cc7845d907"}]
    examples:
      - {call: "aten.scaled_dot_product_attention(q, q, q, m)", q: "const f32[1,1,3,4]", m: "f32[3,3]", fires: stored}
      - {call: "aten.scaled_dot_product_attention(q, k, k)", q: "f32[2,1,3,4]", k: "f32[1,3,4]", fires: layout}
      - {call: "aten.scaled_dot_product_attention(q, q, q, m)", q: "f32[2,3,4]", m: "bool[1,2,3,3]", fires: layout}
      - {call: "aten.scaled_dot_product_attention(q, q, q, m)", q: "f32[1,1,3,4]", m: "f32[3,3]", fires: false, near: [stored, layout]}
