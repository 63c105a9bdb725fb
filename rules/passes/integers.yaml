# yaml-language-server: $schema=../../schema/rules.schema.json
# Passes that corrupt integers, by merging casts or, at fp16, by narrowing a few ops to 16 bits.
format: 3
groups:
  MIL_GATHERS: [mil.gather, mil.gather_along_axis, mil.gather_nd]
rules:
  - id: cast-chain-to-bool
    summary: two casts are merged into one to bool, although the first rounds or wraps some numbers to zero
    scope: mil
    before: common::cast_optimization
    match: mil.cast(x=(whole := mil.cast(x=source)), dtype='bool')
    through: [mil.cast]
    when: whole.dtype in INTS and (source.dtype in FLOATS or bits(source.dtype) > bits(whole.dtype))
    verdict: repair
    reason: the {whole.dtype} is compared with zero
    replace: cast(x, 'int32') != 0
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten._to_copy(aten._to_copy(x, dtype='int64'), dtype='bool')", x: [0.5, -0.25, 1.5, 0.0]}
      - {call: "aten._to_copy(aten._to_copy(i, dtype='uint8'), dtype='bool')", i: [256, 1, 0]}
      - {call: "aten._to_copy(aten._to_copy(i, dtype='float32'), dtype='bool')", i: [256, 1, 0], fires: false}

  - id: int16-narrowing
    summary: integer data and indices are narrowed to 16 bits around gather, squeeze and topk
    why: >-
      The add_int16_cast pass does this to reach the Neural Engine, and checks little more than the range of constants.
    scope: mil
    before: common::add_int16_cast
    ops: [MIL_GATHERS, mil.squeeze, mil.topk]
    applies: {ios: ">=17", precision: fp16}
    let:
      # The rules int16-narrowed-layout and int16-narrowed-scalar-input cover these two cases.
      is_size: x.producer is not None and x.producer.op == 'mil.shape'
      is_unwrapped_input: x.producer is None and node.op == 'mil.squeeze'
      lengths: x.shape[:indices.shape[-1] + 1] if axis is None else [x.shape[axis.value]]
      # The pass does check the length of one static axis of a gather.
      checked: node.op in ['mil.gather', 'mil.gather_along_axis'] and static(lengths)
    cases:
      data:
        when: x.dtype == 'int32' and not x.known and not is_size and not is_unwrapped_input
        reason: its integers could exceed 32,767, so they are not narrowed
      positions:
        ops: [MIL_GATHERS, mil.topk]
        when: not checked and (indices is None or not indices.known) and any(n > 32767 for n in lengths)
        reason: positions along an axis of {max(lengths)} could exceed 32,767, so they are not narrowed
    verdict: repair
    passes: {spare: [common::add_int16_cast]}
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.index_select(x, 0, i)", x: [70000, 5, -40000], i: [2, 0], fires: data}
      - {call: "aten.index(x, [i, j])", x: "f32[2,70000]", i: [1], j: [69999], fires: positions}
      - {call: "aten.index_select(x, 0, i)", x: "f32[70000]", i: [69999], fires: false, near: [data, positions]}

  - id: int16-narrowed-scalar-input
    summary: an integer input of rank 0 is unwrapped by a squeeze, which is narrowed to 16 bits
    scope: mil
    before: common::add_int16_cast
    ops: [mil.squeeze]
    applies: {ios: ">=17", precision: fp16}
    when: x.producer is None and x.dtype == 'int32'
    verdict: repair
    reason: "`{x.name}` could exceed 32,767, so it is not narrowed"
    passes: {spare: [common::add_int16_cast]}
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.add(i, 1)", i: 70000}
      - {call: "aten.add(i, 1)", i: [70000], fires: false}

  - id: int16-narrowed-layout
    summary: squeeze narrows integers to 16 bits, and so does reading a tensor's size
    why: Only the exported graph knows how large a size can be, and a slice is not narrowed.
    ops: [aten.squeeze, aten.sym_size]
    applies: {ios: ">=17", precision: fp16}
    let:
      named: dim_list(dim, self.rank)
      dropped: "[d in named and static(self.shape[d]) and self.shape[d] == 1 for d in range(self.rank)]"
      zeros: "[0] * self.rank"
    cases:
      squeeze:
        ops: [aten.squeeze]
        when: self.dtype in ['int32', 'int64'] and not self.constant and result.rank < self.rank
        convert: mil.slice_by_index(x=self, begin=zeros, end=zeros, end_mask=[True] * self.rank, squeeze_mask=dropped)
      size:
        ops: [aten.sym_size]
        when: self.shape[dim] > 32767
        convert: self.shape[dim]
    verdict: repair
    reason: converted without the op that would narrow its integers to 16 bits
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.add(aten.squeeze(x, 0), 1)", x: [[70000, 5]], fires: squeeze}
      - {call: "aten.add(i, x.shape[0])", x: "f32[70000..90000]", i: [1], fires: size}
      - {call: "aten.add(aten.squeeze(x, 0), x.shape[1])", x: "f32[1,4..9]", fires: false, near: [squeeze, size]}

  - id: untyped-constant
    summary: the known part of a partly known tensor is folded into an int32 constant, whatever its dtype
    why: >-
      concat tracks small tensors element by element, with a symbol for each unknown one. A slice that contains no
      symbol becomes a constant, but its array has the dtype object.
    scope: mil
    before: common::const_elimination
    when: any(t.dtype != 'int32' for t in untyped_constants)
    verdict: repair
    reason: its folded constant is given its own dtype, which would otherwise be int32
    passes: {add: [coreml_rules::type_constants]}
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.add(x, aten.slice(aten.cat([c, x], 1), 1, 0, 1))", x: "f32[2,1]", c: "const f32[2,2]", ignore: [known-part-of-join]}
      - {call: "aten.constant_pad_nd(x, [1, -1], 0.5)", x: "f32[2,1]", ignore: [known-part-of-join]}
      - {call: "aten.add(x, aten.slice(aten.cat([c, x], 1), 1, 1, 3))", x: "f32[2,1]", c: "const f32[2,2]", fires: false}
