# yaml-language-server: $schema=../../schema/rules.schema.json
# Work that must not be done in float16, and work that need not be done at run time.
format: 3
groups:
  # A small error in the input of these ops can change the result by a full integer step, or a full period.
  ROUNDINGS: [aten.floor, aten.ceil, aten.round, aten.trunc, aten.floor_divide, aten.remainder, aten.div.Tensor_mode]
  WAVES: [aten.sin, aten.cos]
  ON_POSITIONS: [MOVES, ARITHMETIC, ROUNDINGS, COMPARISONS, WAVES, aten.arange, aten.scalar_tensor, aten.full, aten.log,
                 aten.pow, aten.matmul, aten.mm, aten.bmm, aten.outer, aten.einsum]
  CREATIONS: [aten.arange, aten.full, aten.zeros, aten.ones, aten.empty, aten.full_like, aten.zeros_like, aten.ones_like,
              aten.empty_like, aten.new_full, aten.new_zeros, aten.new_ones, aten.new_empty, aten.scalar_tensor]
rules:
  - id: integers-through-floats
    summary: >-
      lengths and positions that pass through floats are rounded in float16, which represents integers exactly only up
      to 2,048
    why: >-
      A mask or a count that only feeds ordinary arithmetic loses no more precision than any other float, and is left
      alone.
    ops: [ON_POSITIONS]
    applies: {precision: fp16}
    let:
      needs_exact: >-
        [n for n in downstream(node, ON_POSITIONS) if n.op in ROUNDINGS + COMPARISONS + WAVES
        or n.op == 'aten._to_copy' and n.result.dtype in INTS]
    when: >-
      (from_integers(result, ON_POSITIONS) or result.dtype not in FLOATS
      and any(from_integers(t, ON_POSITIONS) for t in inputs))
      and any(all(t.constant or t.dtype in INTS or from_integers(t, ON_POSITIONS) for t in n.inputs)
      and any(from_integers(t, ON_POSITIONS) for t in n.inputs + n.results) for n in needs_exact)
    verdict: float32
    reason: it computes with lengths or positions, which float16 represents exactly only up to 2,048
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten._to_copy(aten.floor(aten.div(aten._to_copy(n, dtype='float32'), 2)), dtype='int64')", n: [5003, 9]}
      - {call: "aten.sin(aten.mul(aten._to_copy(n, dtype='float32'), w))", n: [3001, 2999], w: "const f32[2] = [1.0, 0.9]"}
      - {call: "aten.sin(aten.mul(aten._to_copy(n, dtype='float32'), x))", n: [1, 0], x: "f32[2]", fires: false}

  - id: weights-alone
    summary: an op that depends only on weights is constant-folded during lowering
    why: >-
      coremltools folds data movement ops and plain arithmetic itself. Other ops would run on every call, or outside
      Core ML. A result that is much larger than its weights, such as a dequantized weight, would grow the file and is
      not folded.
    ops: ["*"]
    except_ops: [MOVES, ARITHMETIC, COMPARISONS, CREATIONS]
    when: >-
      len(results) == 1 and result.constant and not result.is_size and not node.is_view and node.namespace == 'aten'
      and result.dtype not in COMPLEX and result.numel > 0 and not any(t.is_size for t in inputs)
      and result.numel * bits(result.dtype) / 8 <= max(262144, 1.5 * result.weight_bytes)
      and all(source.namespace == 'aten' for t in inputs for source in upstream(t, MOVES + ARITHMETIC))
    verdict: repair
    reason: it is computed once, and its {result.numel} values are stored
    replace: stored()
    examples:
      - {call: "aten.add(x, aten.upsample_bicubic2d(t, [3, 3], False))", x: "f32[1,2,3,3]", t: "const f32[1,2,4,4]"}
      - {call: "aten.add(x, aten.linear(c, c))", x: "f32[1]", c: "const f32[400,1]", fires: false}
