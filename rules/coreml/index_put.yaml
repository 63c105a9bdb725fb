# yaml-language-server: $schema=../../schema/rules.schema.json
# Writes through an index, such as a KV cache update.
format: 3
rules:
  - id: index-put-beside-slice
    summary: index_put next to a full slice (`:`) converts only with single-entry integer indices
    why: The converter turns it into a slice update, one position wide in each indexed dim.
    ops: [aten.index_put]
    let:
      dims: "[d for d in range(len(indices)) if indices[d] is not None]"
      part: "[1 if d in dims else self.shape[d] for d in range(self.rank)]"
      has_mask: any(i.dtype == 'bool' for i in given_indices)
      single: not has_mask and all(i.numel == 1 for i in given_indices)
      scattered: put(self, indices, values, accumulate)
    when: any(i is None for i in indices)
    cases:
      multi-entry:
        when: not has_mask and any(i.numel != 1 for i in given_indices)
        reason: "the index has {max(i.numel for i in given_indices)} entries; only 1 converts next to a slice"
        convert: scattered
      mask:
        when: has_mask
        reason: a mask does not convert next to a slice
        help: Use torch.where or masked_fill.
      accumulate:
        when: accumulate and not has_mask
        reason: accumulate=True does not convert next to a slice
        convert: scattered
      dynamic:
        when: not has_mask and not static(part)
        reason: "another dim has a dynamic size: the part written is {part}"
        convert: scattered
      no-fit:
        when: single and static(part) and not broadcasts(values.shape, part)
        reason: values of shape {values.shape} do not broadcast to the selected part, {part}
        convert: scattered
      bool-data:
        when: self.dtype == 'bool' and ios < 18 and not has_mask
        reason: bool data converts next to a slice only from iOS 18
        convert: scattered
      misplaced:
        when: >-
          single and (len(given_indices) > 1 or given_indices[0].rank != 1)
          and any(values.shape[k] != 1 for k in range(values.rank) if k + self.rank - values.rank < max(dims))
        reason: >-
          the values vary along a dim before the last indexed one, where torch and the converter lay them out
          differently
        convert: scattered
    verdict: cpu
    fixed: converted as a scatter, since the stock converter cannot write this next to a slice
    help: Write one position at a time, assign to a slice, or pass fix=True to convert it as a scatter.
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/pull/24317"}]
    examples:
      - {call: "aten.index_put(y, [None, i], v)", y: "f32[2,4]", i: [0, -2], v: "f32[2,2]", fires: multi-entry}
      - {call: "aten.index_put(y, [None, i, None, j], v)", y: "f32[2,4,3,3]", i: [[0], [2]], j: [1, 2], v: "f32[2,2,2,3]", fires: multi-entry}
      - {call: "aten.index_put(y, [None, m], v)", y: "f32[2,4]", m: [true, false, true, false], v: "f32[]", fires: mask}
      - {call: "aten.index_put(y, [None, i], v, True)", y: "f32[2,4]", i: [2], v: "f32[2,1]", fires: accumulate}
      - {call: "aten.index_put(y, [None, i], v)", y: "f32[2..6,4,3]", i: [2], v: "f32[3]", fires: dynamic}
      - {call: "aten.index_put(y, [None, i], v)", y: "f32[3,4,2]", i: 1, v: "f32[3,2]", fires: no-fit}
      - {call: "aten.index_put(y, [None, i], v)", y: "bool[2,4]", i: [2], v: "bool[2,1]", target: 17, fires: bool-data}
      - {call: "aten.index_put(y, [None, i, None, i], v)", y: "f32[2,4,2,3]", i: [1], v: "f32[2,1]", fires: misplaced}
      - {call: "aten.index_put(y, [None, i], v)", y: "f32[2,4]", i: [2], v: "f32[2,1]", fires: false, near: [multi-entry, mask, accumulate, no-fit]}
      - {call: "aten.index_put(y, [None, i], v)", y: "f32[2,4..9]", i: [2], v: "f32[2,1]", fires: false, near: dynamic}
      - {call: "aten.index_put(y, [None, i], v)", y: "bool[2,4]", i: [2], v: "bool[2,1]", fires: false, near: bool-data}
      - {call: "aten.index_put(y, [None, i, i], v)", y: "f32[2,4,3]", i: [1], v: "f32[]", fires: false, near: misplaced}

  - id: index-put-negative-index
    summary: next to a slice, an index of -1 becomes the empty slice from -1 to 0
    ops: [aten.index_put]
    when: >-
      any(i is None for i in indices)
      and any(i is not None and i.dtype != 'bool' and (not i.constant or i.low < 0) for i in indices)
    verdict: repair
    reason: an index that may be negative is converted to its non-negative equivalent
    convert: stock(indices=[None if i is None else from_start(i, n) for i, n in zip(indices, self.shape)])
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/pull/24317"}]
    examples:
      - {call: "aten.index_put(y, [None, i], v)", y: "f32[2,4]", i: [-1], v: "f32[2,1]"}
      - {call: "aten.index_put(y, [None, i], v)", y: "f32[2,4]", i: "const i64[1] = -1", v: "f32[2,1]"}
      - {call: "aten.index_put(y, [None, i], v)", y: "f32[2,4]", i: "const i64[1] = 2", v: "f32[2,1]", fires: false}

  - id: index-put-mixed-indices
    summary: without a slice, several indices convert only if all are integers of one shape
    ops: [aten.index_put]
    let:
      has_mask: any(i.dtype == 'bool' for i in indices)
    when: len(indices) > 1 and all(i is not None for i in indices)
    cases:
      shapes:
        when: not has_mask and any(i.shape != indices[0].shape for i in indices)
        reason: the indices have shapes {[i.shape for i in indices]}, and the converter does not broadcast them
        help: Expand the indices to one shape, or pass fix=True.
        convert: put(self, indices, values, accumulate)
      mask:
        when: has_mask
        reason: a mask does not convert beside another index
        help: Use torch.where or masked_fill.
    verdict: cpu
    fixed: its indices are broadcast and it is converted as a scatter, which the stock converter does not do
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/pull/24317"}]
    examples:
      - {call: "aten.index_put(y, [i, j], v)", y: "f32[2,4]", i: [[0], [1]], j: [1, 3], v: "f32[2,2]", fires: shapes}
      - {call: "aten.index_put(y, [m, j], v)", y: "f32[2,4]", m: [true, false], j: [1], v: "f32[]", fires: mask}
      - {call: "aten.index_put(y, [i, j], v)", y: "f32[2,4]", i: [0, 1], j: [1, 3], v: "f32[2]", fires: false, near: [shapes, mask]}

  - id: index-put-operands
    summary: without a slice, the converter returns bools as integers and mishandles values of another rank
    ops: [aten.index_put]
    when: all(i is not None for i in indices)
    cases:
      integers:
        when: >-
          all(i.dtype != 'bool' for i in indices) and (self.dtype == 'bool' or indices[0].rank == 0
          or values.rank > indices[0].rank + self.rank - len(indices))
        convert: put(self, indices, values, accumulate)
      one-value-through-mask:
        when: len(indices) == 1 and indices[0].dtype == 'bool' and values.numel == 1 and static(values.numel)
        convert: >-
          where(reshape(indices[0], indices[0].shape + [1] * (self.rank - indices[0].rank)),
          reshape(values, []) + self if accumulate else reshape(values, []), self)
    verdict: repair
    reason: converted as a scatter or a select, since the stock converter mishandles these values
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.logical_not(aten.index_put(y, [i], v))", y: "bool[4]", i: 1, v: "bool[]", fires: integers}
      - {call: "aten.index_put(y, [m], v)", y: "f32[2,3]", m: [true, false], v: "f32[]", fires: one-value-through-mask}
      - {call: "aten.index_put(y, [i], v)", y: "f32[4]", i: [1], v: "f32[]", fires: false, near: [integers, one-value-through-mask]}

  - id: index-put-dynamic-mask
    summary: the converter rejects a mask unless it can prove that the dynamic sizes match
    ops: [aten.index_put]
    let:
      mask: indices[0]
      found: mil.non_zero(x=cast(mask, 'int32'))
      positions: "[reshape(cut(found, 1, d, d + 1), [-1]) for d in range(mask.rank)]"
    when: >-
      len(indices) == 1 and mask.dtype == 'bool' and not static(mask.shape + self.shape[:mask.rank])
      and not (static(values.numel) and values.numel == 1)
    verdict: repair
    reason: the mask has shape {mask.shape}, so it is converted as a list of positions
    convert: put(self, positions, values, accumulate)
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.index_put(y, [m], v)", y: "f32[4..9,3]", m: "bool[4..9] = [True, False, True, True]", v: "f32[3]"}
      - {call: "aten.index_put(y, [m], v)", y: "f32[4,3..9]", m: "bool[4]", v: "f32[3..9]", fires: false}
