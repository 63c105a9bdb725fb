# yaml-language-server: $schema=../../schema/rules.schema.json
# Dynamic shapes.
format: 3
rules:
  - id: size-on-edge
    summary: a Core ML model takes and returns tensors, never a size
    why: This also rules out a partition whose only inputs are sizes.
    scope: boundary
    when: value.is_size
    verdict: cpu
    reason: the size `{value.name}` would cross the delegate boundary
    help: Use -1 in reshape and expand, or fix the CPU fallback that separates the ops that use this size.
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/4658"}]
    examples:
      - {call: "aten.slice(aten.asinh(aten.slice(x, 0, 0, x.shape[0] - 1)), 0, 0, x.shape[0] - 2)", x: "f32[5..9,3]"}
      - {call: "aten.slice(aten.sinh(aten.slice(x, 0, 0, x.shape[0] - 1)), 0, 0, x.shape[0] - 2)", x: "f32[5..9,3]", fires: false}

  - id: size-from-operand
    summary: a view or an expand can infer its dynamic size from its operand, so the size need not be passed to it
    why: >-
      Export computes each size once, for all its users. If they end up in several delegates, the size and all its users
      would run on the CPU. The call is rewritten only in that case, since a converter can infer more from an explicit
      size.
    ops: [aten.view.default, aten._unsafe_view, aten.expand.default]
    let:
      dynamic: "[d for d in range(result.rank) if not static(result.shape[d])]"
    when: >-
      sizes_cross_edges and not static(size)
      and (all(d - result.rank >= -self.rank and not static(self.shape[d - result.rank]) for d in dynamic)
      if node.op == 'aten.expand' else len(dynamic) == 1)
    verdict: repair
    reason: the dynamic size is written as -1
    replace: stock(size=[n if static(n) else -1 for n in result.shape])
    examples:
      - {call: "aten.view(aten.asinh(aten.view(x, [x.shape[0], 2, 2])), [x.shape[0], 4])", x: "f32[2..9,4]"}
      - {call: "aten.expand(aten.asinh(aten.expand(x, [x.shape[0], 2])), [3, x.shape[0], 2])", x: "f32[2..9,1]"}
      - {call: "aten.view(aten.sinh(aten.view(x, [x.shape[0], 2, 2])), [x.shape[0], 4])", x: "f32[2..9,4]", fires: false}

  - id: data-dependent-input
    summary: a Core ML model cannot take a tensor whose shape depends on data
    scope: boundary
    when: enters and not static(value.shape) and value.data_dependent
    verdict: cpu
    reason: it reads `{value.name}`, whose shape depends on data and may be empty
    help: Keep the shape static, with torch.where in place of a mask.
    evidence: [{grade: reported, source: "https://github.com/pytorch/torchchat/pull/742"}]
    examples:
      - {call: "aten.cos(aten.index(x, [m, i]))", x: "f32[4,2]", m: [true, false, true, true], i: [1]}
      - {call: "aten.cos(aten.masked_fill(x, m, 0.0))", x: "f32[4]", m: [true, false, true, true], fires: false}

  - id: data-dependent-slice
    summary: ExecuTorch cannot slice an axis whose size depends on data, as in keep[:100], if a bound may lie beyond it
    ops: [aten.slice]
    let:
      fits: "[bound is None or bound >= 2 ** 62 or abs(bound) <= self.shape[dim] for bound in [start, end]]"
      first: 0 if start is None else start if start >= 0 else aten.clamp(aten.scalar_tensor(self.shape[dim] + start, dtype='int64'), 0)
    when: self.data_dependent and not static(self.shape[dim]) and static([start, end, step]) and not static(fits)
    verdict: repair
    reason: it gathers the positions of the slice that exist
    replace: aten.index_select(self, dim, aten.arange(result.shape[dim]) * step + first)
    evidence: [{grade: reproduced}]
    examples:
      - call: "[aten.sum(aten.slice(y, 0, a, b)) for y in [aten.index(x, [m])] for a, b in [[0, 2], [-2, None]]]"
        x: f32[4]
        m: [true, false, true, true]
      - {call: "aten.slice(x, 0, 0, 2)", x: "f32[4..9]", fires: false}

  - id: dynamic-split
    summary: the converter of split needs its sizes at export
    why: >-
      ExecuTorch's edge verifier would also specialize the sizes to those of the example, so the call is replaced before
      partitioning where that is possible.
    ops: [aten.split_with_sizes]
    when: not static(split_sizes)
    verdict: repair
    reason: converted as slices, since the converter of split needs its sizes at export
    replace: >-
      [aten.slice(self, dim, sum(split_sizes[:i]), sum(split_sizes[:i + 1])) for i in range(len(split_sizes))]
    convert: >-
      [cut(self, dim, sum(split_sizes[:i]), sum(split_sizes[:i + 1])) for i in range(len(split_sizes))]
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.split_with_sizes(x, [x.shape[0] - 2, 2])", x: "f32[4..9,2]"}
      - {call: "aten.split_with_sizes(x, [1, 1], 1)", x: "f32[4..9,2]", fires: false}

  - id: size-arithmetic
    summary: coremltools has no converter for this arithmetic on sizes
    ops: [sym.min, sym.max, sym.mod]
    let:
      both: promote([a, b])
    cases:
      min: {ops: [sym.min], convert: "mil.minimum(x=both[0], y=both[1])"}
      max: {ops: [sym.max], convert: "mil.maximum(x=both[0], y=both[1])"}
      mod: {ops: [sym.mod], convert: "both[0] % both[1]"}
    verdict: repair
    reason: computed with MIL's integer ops, since coremltools has no converter for it
    examples:
      - call: aten.slice(x, 0, sym_max(9 - x.shape[0], 1), sym_min(x.shape[0], 9) - x.shape[0] % 2)
        x: f32[7..20,2]
        fires: [min, max, mod]
      - {call: "aten.slice(x, 0, 0, x.shape[0] - 1)", x: "f32[7..20,2]", fires: false}

  - id: size-through-floats
    summary: Core ML cannot compute a size through floats, so a size such as ceil(n / 4) is computed with integers
    ops: [sym.ceil, sym.floor, sym.trunc]
    when: result.has_integer_form
    verdict: repair
    reason: it is computed with integers
    replace: in_integers()
    examples:
      - call: >-
          [aten.arange(n) for n in [sym_ceil(x.shape[0] / 4), sym_floor(sym_float(x.shape[0]) * 0.75),
          sym_trunc(sym_float(x.shape[0]) / 3.0)]] + [aten.cos(x)]
        x: f32[9..20]
        precision: fp16
      # 50 * 1.1 is just above 55 in floats, so it is rounded up to 56.
      - {call: "aten.arange(sym_ceil(sym_float(x.shape[0]) * 1.1))", x: "f32[9..20]", fires: false}
