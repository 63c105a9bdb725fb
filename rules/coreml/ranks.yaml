# yaml-language-server: $schema=../../schema/rules.schema.json
# Tensors of more than 5 dims.
#
# An op on them is done on merged axes, between two views. Where two such views meet, the tensor between them is removed.
format: 3
groups:
  RESHAPES: [aten.view.default, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.clone, aten.alias, aten.detach,
             aten.lift_fresh_copy]
  ALONG_DIMS: [aten.slice, aten.select, aten.index_select, aten.softmax, aten._softmax, aten.log_softmax,
    aten._log_softmax, aten.cumsum, aten.cumprod, aten.glu, aten.sort, aten.topk, SPLITS, aten.sum, aten.mean, aten.prod,
    aten.amax, aten.amin, aten.max.dim, aten.min.dim, aten.max.default, aten.min.default, aten.argmax, aten.argmin,
    aten.any, aten.all, aten.var, aten.std, aten.var_mean, aten.logsumexp, aten.linalg_vector_norm]
let:
  # A complex tensor's parts are left to complex_pairs.yaml.
  has_high_rank: >-
    any(t.rank > 5 for t in tensors_used)
    and all(t.dtype not in COMPLEX and all(not static(n) or n > 0 for n in t.shape) for t in tensors_used)
    and not any(t.rank > 5 and t.producer is not None and t.producer.op == 'aten.view_as_real' for t in inputs)
rules:
  - id: merged-axes
    summary: Core ML's tensors have at most 5 dims, so this op is done on merged axes
    ops: [ALONG_DIMS, aten.unfold, aten.permute, aten.transpose, JOINS, aten.gather, aten.index, aten.expand, aten.repeat,
          aten.flip, aten.roll, aten.constant_pad_nd, aten.matmul, aten.scaled_dot_product_attention, aten.linear,
          aten.layer_norm, aten.rms_norm, aten.embedding]
    when: has_high_rank and not any(t.data_dependent for t in tensors_used)
    cases:
      along:
        ops: [ALONG_DIMS]
        # For these two, an empty list of dims means none.
        when: dim != [] or node.op not in ['aten.any', 'aten.all']
        replace: in_3d([self], dim=dim)
      unfolded: {ops: [aten.unfold], replace: "in_3d([self], dimension=dimension)"}
      permuted: {ops: [aten.permute], replace: "permuted(self, dims)"}
      transposed: {ops: [aten.transpose], replace: "transposed(self, dim0, dim1)"}
      joined: {ops: [aten.cat], replace: "in_3d(tensors, dim=dim)"}
      stacked: {ops: [aten.stack], replace: "stack_in_3d(tensors, dim)"}
      slice-written: {ops: [aten.slice_scatter], replace: "in_3d([self, src], dim=dim)"}
      entry-written: {ops: [aten.select_scatter], replace: "select_scatter_in_3d(self, src, dim, index)"}
      gathered:
        ops: [aten.gather]
        when: all(self.shape[d] == index.shape[d] for d in range(self.rank) if d != dim % self.rank)
        replace: in_3d([self, index], dim=dim)
      indexed:
        ops: [aten.index]
        when: len(given_indices) == 1 and given_indices[0].dtype != 'bool'
        replace: index_in_3d(self, indices)
      expanded: {ops: [aten.expand], replace: "expand_in_3d(self, size)"}
      repeated: {ops: [aten.repeat], replace: "repeat_in_3d(self, repeats)"}
      flipped:
        ops: [aten.flip]
        when: len(dims) > 0
        replace: flip_in_3d(self, dims)
      rolled:
        ops: [aten.roll]
        when: len(dims) > 0
        replace: roll_in_3d(self, shifts, dims)
      padded: {ops: [aten.constant_pad_nd], replace: "pad_in_3d(self, pad, value)"}
      batched:
        ops: [aten.matmul, aten.scaled_dot_product_attention]
        when: not enable_gqa and all(t.rank > 1 for t in inputs)
        replace: reshape(stock_on(aligned(inputs, 2)), result.shape)
      rows:
        ops: [aten.linear]
        when: bias is None or bias.rank < 2
        replace: on_rows(input, input.shape[-1:])
      normalized: {ops: [aten.layer_norm, aten.rms_norm], replace: "on_rows(input, normalized_shape)"}
      looked-up: {ops: [aten.embedding], replace: "reshape(stock(indices=reshape(indices, [-1])), result.shape)"}
    verdict: repair
    reason: it would have rank {max(t.rank for t in tensors_used)}, so it is done on merged axes
    examples:
      - call: >-
          [aten.amax(aten.cat([aten.flip(aten.matmul(y, aten.transpose(y, -1, -2)), [1, 4]),
          aten.constant_pad_nd(aten.linear(aten.index(y, [None, i]), w), [0, 1])]), [1, 3])
          for y in [aten.expand(aten.view(x, [-1, 2, 1, 2, 3, 2]), [-1, -1, 2, -1, -1, -1])]]
        x: f32[2..4,24]
        w: const f32[2,2]
        i: [1, 0]
        fires: [along, transposed, joined, indexed, expanded, flipped, padded, batched, rows]
      - call: >-
          [aten.reshape(t, [-1]) for y in [aten.view(x, [2, 1, 3, 2, 2])] for z in [aten.stack([y, aten.cos(y)], 2)]
          for j in [aten.view(i, [2, 1, 2, 3, 2])]
          for t in [aten.unfold(y, 2, 2, 1), aten.permute(z, [3, 1, 0, 5, 2, 4]), aten.select_scatter(z, y, 2, 1),
          aten.slice_scatter(z, aten.unsqueeze(y, 2), 2, 0, 1), aten.gather(z, 5, aten.unsqueeze(j, 5)),
          aten.repeat(y, [2, 1, 1, 2, 1, 1]), aten.roll(z, [1, -1], [3, 0]), aten.layer_norm(z, [2, 2]), aten.embedding(w, j)]]
        x: f32[24]
        w: const f32[2,2]
        i: i64[24] = [0, 1, 1, 0, 1, 1, 0, 0, 0, 1, 0, 1, 1, 1, 0, 0, 1, 0, 0, 0, 1, 1, 0, 1]
        fires: [stacked, unfolded, permuted, entry-written, slice-written, gathered, repeated, rolled, normalized, looked-up]
      # The same ops, within five dims.
      - call: >-
          [aten.amax(x, [1]), aten.unfold(x, 0, 2, 1), aten.permute(x, [3, 1, 0, 2]), aten.transpose(x, 0, 1), aten.cat([x, x]),
          aten.stack([x, x]), aten.slice_scatter(x, aten.cos(x)), aten.select_scatter(x, aten.sum(x, [0]), 0, 1),
          aten.gather(x, 0, i), aten.index(w, [i]), aten.expand(x, [2, 2, 2, 2, 2]), aten.repeat(x, [2, 1, 1, 1, 1]),
          aten.flip(x, [0]), aten.roll(x, [1], [0]), aten.constant_pad_nd(x, [0, 1]), aten.matmul(x, x), aten.linear(x, w),
          aten.layer_norm(x, [2]), aten.embedding(w, i)]
        x: f32[2,2,2,2]
        w: const f32[2,2]
        i: i64[2,2,2,2] = 1
        fires: false
        near: [along, unfolded, permuted, transposed, joined, stacked, slice-written, entry-written, gathered, indexed,
               expanded, repeated, flipped, rolled, padded, batched, rows, normalized, looked-up]

  - id: merged-elementwise
    summary: Core ML's tensors have at most 5 dims, so axes that an element-wise op treats alike are merged
    ops: ["*"]
    except_ops: [RESHAPES]
    when: >-
      has_high_rank and len(results) == 1 and (node.is_pointwise or node.op in ['aten._to_copy', 'aten.copy',
      'aten.where.self', 'aten.masked_fill', 'aten.floor_divide', 'aten.fill', 'aten.zeros_like', 'aten.ones_like',
      'aten.full_like', 'aten.hardswish', 'aten.hardsigmoid', 'aten.leaky_relu', 'aten.relu6'])
    verdict: repair
    reason: it would have rank {result.rank}, so it is done on merged axes
    replace: reshape(stock_on(aligned(inputs, 0)), result.shape)
    examples:
      - call: aten.view(aten.mul(aten.view(x, [2, 1, 2, 1, 2, 1]), aten.view(y, [1, 3, 1, 3, 1, 3])), [-1])
        x: f32[8]
        y: f32[27]
      - {call: "aten.cos(x)", x: "f32[2,1,2,1,2]", fires: false}

  - id: high-rank-pieces
    summary: this op has pieces of more than 5 dims, so it is decomposed early enough for their axes to be merged
    ops: [aten.einsum, aten.pad, aten.tile, aten.repeat_interleave.self_int, aten.zeros, aten.ones, aten.full,
          aten.new_zeros, aten.new_ones, aten.new_full]
    when: >-
      (has_high_rank or node.op == 'aten.repeat_interleave' and self.rank == 5
      or node.op == 'aten.einsum' and len(distinct(equation)) - sum([c in equation for c in [',', '-', '>', ' ']]) > 5)
      and result.dtype not in COMPLEX
    verdict: repair
    reason: decomposed early, so that the axes of its pieces can be merged to at most 5
    replace: pieces() if size is None else reshape(stock(size=[prod(size)]), size)
    examples:
      - {call: "aten.reshape(aten.einsum('nhwpqc->nchpwq', [aten.view(x, [-1, 2, 2, 2, 2, 3])]), [-1, 48])", x: "f32[2..4,48]"}
      - {call: "aten.einsum('nhwc->nchw', [x])", x: "f32[2,2,2,3]", fires: false}

  - id: reshapes-through-high-rank
    summary: a tensor of more than 5 dims that is only reshaped again is removed
    # Of all reshapes, these can lower the rank.
    ops: [aten.view.default, aten._unsafe_view, aten.squeeze]
    let:
      source: origin(self, RESHAPES)
    when: has_high_rank and result.rank <= 5 and (source.rank <= 5 or result.constant)
    verdict: repair
    reason: its source is reshaped directly, so that no tensor has more than 5 dims
    replace: stored() if source.rank > 5 else reshape(source, result.shape)
    examples:
      - {call: "aten.cos(aten.squeeze(aten.view(x, [-1, 1, 2, 1, 2, 2]), [1, 3]))", x: "f32[2..4,8]"}
      - {call: "aten.cos(aten._unsafe_view(aten.unsqueeze(x, 0), [4, 2]))", x: "f32[2,1,2,1,2]"}
      - {call: "aten.cos(aten.view(x, [16]))", x: "f32[2,1,2,1,2,2]", fires: false}

  - id: rank-above-5
    summary: Core ML's tensors have at most 5 dims
    why: >-
      This rule covers what the rules above have not replaced. coremltools itself rewrites a static, unbranched chain of view,
      permute and clone into steps of lower rank.
    ops: ["*"]
    let:
      # A stored palette has two more dims than its weight, and Core ML allows that.
      high: "[t for t in tensors_used if t.rank > 5 and not (t.constant and node.op == 'quant.dequantize_codebook')]"
    when: >-
      len(high) > 0 and (node.op not in ['aten.view', 'aten._unsafe_view', 'aten.permute', 'aten.clone']
      or any(not static(t.shape) or len(t.users) != 1 or t.constant for t in high))
    verdict: cpu
    reason: it reads or makes a tensor of rank {max(t.rank for t in high)}, and Core ML's limit is 5
    help: Merge dims that the op treats alike.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.view(aten.index(aten.view(x, [2, 1, 2, 1, 2, 2]), [i, i]), [-1])", x: "f32[16]", i: [0]}
      - {call: "aten.reshape(aten.permute(aten.view(x, [2, 3, 2, 2, 2, 2]), [0, 1, 3, 2, 4, 5]), [96])", x: "f32[96]", fires: false}

  - id: rank-above-5-edge
    summary: a Core ML model cannot take or return a tensor of more than 5 dims
    scope: boundary
    when: value.rank > 5
    verdict: cpu
    reason: "`{value.name}` has rank {value.rank} and would cross the delegate boundary"
    help: Merge dims that the model treats alike.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.index(aten.view(aten.cos(x), [2, 1, 2, 1, 2, 2]), [i, i])", x: "f32[16]", i: [0]}
      - {call: "aten.cos(aten.view(x, [16]))", x: "f32[2,1,2,2,2]", fires: false}
