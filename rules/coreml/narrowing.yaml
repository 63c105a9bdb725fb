# yaml-language-server: $schema=../../schema/rules.schema.json
# At fp16 precision, coremltools narrows the integers of a few ops to 16 bits.
format: 1
rules:
  - id: int16-narrowing
    summary: integer data and indices are narrowed to 16 bits around gather and topk
    why: The add_int16_cast pass does so to reach the Neural Engine, and checks the range of constants only.
    ops: [aten.index, aten._unsafe_index, aten.index_select, aten.gather, aten.embedding, aten.roll, aten.sort, aten.topk,
          aten.cumprod]
    applies: {ios: ">=17", precision: fp16}
    let:
      data: args[0]
      given: "[i for i in indices if i is not None] if is_list(indices) else []"
      # coremltools does check the length of a static axis that one index reads.
      unchecked: >-
        [data.shape[d] for d in range(len(indices)) if indices[d] is not None
        and (len(given) > 1 or indices[d].dtype == 'bool' or not static(data.shape[d]))] if is_list(indices)
        else data.shape if node.op == 'aten.roll' and not static(data.shape)
        else [n for n in data.shape[dim or 0:][:1] if not static(n) or node.op == 'aten.topk']
    cases:
      data:
        when: data.dtype in ['int32', 'int64'] and not data.constant
        reason: "{data.dtype} values could pass 32,767, so nothing is narrowed in this delegate"
      positions:
        when: any(n > 32767 for n in unchecked)
        reason: positions along an axis of {max(unchecked)} could pass 32,767, so nothing is narrowed in this delegate
    verdict: repair
    passes: {skip: [common::add_int16_cast]}
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/issues/2222"}]
    examples:
      - {call: "aten.index_select(x, 0, i)", x: [70000, 5, -40000], i: [2, 0], fires: data}
      - {call: "aten.index(x, [i, j])", x: "f32[2,70000]", i: [1], j: [69999], fires: positions}
      - {call: "aten.index_select(x, 0, i)", x: "f32[70000]", i: [69999], fires: false, near: [data, positions]}

  - id: int16-narrowed-layout
    summary: integers are narrowed to 16 bits by squeeze, and so are sizes when they are read
    ops: [aten.squeeze, aten.sym_size]
    applies: {ios: ">=17", precision: fp16}
    cases:
      squeeze:
        ops: [aten.squeeze]
        when: self.dtype in ['int32', 'int64'] and not self.constant and result.rank < self.rank
        convert: >-
          mil.slice_by_index(x=self, begin=[0] * self.rank, end=[0] * self.rank, end_mask=[True] * self.rank,
          squeeze_mask=[static(self.shape[d]) and self.shape[d] == 1
          and (dim is None or d in [a % self.rank for a in (dim if is_list(dim) else [dim])]) for d in range(self.rank)])
      size:
        ops: [aten.sym_size]
        when: self.shape[dim] > 32767
        convert: self.shape[dim]
    verdict: repair
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/issues/2222"}]
    examples:
      - {call: "aten.add(aten.squeeze(x, 0), 1)", x: [[70000, 5]], fires: squeeze}
      - {call: "aten.add(i, x.shape[0])", x: "f32[70000..90000]", i: [1], fires: size}
      - {call: "aten.add(aten.squeeze(x, 0), x.shape[1])", x: "f32[1,4..9]", fires: false, near: [squeeze, size]}

  - id: int16-narrowed-scalar-input
    summary: an integer input of rank 0 is unwrapped by a squeeze, which is narrowed to 16 bits
    scope: boundary
    applies: {ios: ">=17", precision: fp16}
    when: enters and value.rank == 0 and value.dtype in ['int32', 'int64'] and not value.is_size
    verdict: repair
    reason: "`{value.name}` could pass 32,767, so nothing is narrowed in this delegate"
    passes: {skip: [common::add_int16_cast]}
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/issues/2222"}]
    examples:
      - {call: "aten.add(i, 1)", i: 70000}
      - {call: "aten.add(i, 1)", i: [70000], fires: false}
