# yaml-language-server: $schema=../../schema/rules.schema.json
# Reads through an index, scatters and slices.
format: 3
rules:
  - id: index-mask-position
    summary: indexing converts with one mask only if that is the last and only index
    ops: [aten.index, aten._unsafe_index]
    let:
      given: "[i for i in indices if i is not None]"
    when: any(i.dtype == 'bool' for i in given) and (len(given) > 1 or len(indices) > 1 and given[0].rank > 1)
    verdict: cpu
    help: Index with the mask alone, or with its nonzero().
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.sum(aten.index(x, [m, i]))", x: "f32[3,4]", m: [true, false, true], i: [1]}
      - {call: "aten.index(x, [i, i])", x: "f32[3,4]", i: [1], fires: false}

  - id: negative-index-narrowed
    summary: an index computed at run time may be narrowed to uint16, which wraps a negative entry
    ops: [aten.index, aten._unsafe_index]
    applies: {ios: ">=17", precision: fp16}
    when: all(i is None or i.dtype != 'bool' for i in indices) and any(i is not None and not i.constant for i in indices)
    verdict: repair
    reason: an index that may be negative is converted to its non-negative equivalent
    convert: stock(indices=[None if i is None else from_start(i, n) for i, n in zip(indices, self.shape)])
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.index(aten.index(x, [c]), [i])", x: "f32[4,2]", c: "const i64[3] = [2, 0, 3]", i: [-1, 0]}
      - {call: "aten.index(x, [c])", x: "f32[4,2]", c: "const i64[3] = [2, 0, -1]", fires: false}

  - id: gather-shapes
    summary: MIL gathers and scatters only when the shapes agree in every other dim
    ops: [aten.gather, aten.index_select, aten.scatter, aten.scatter_add]
    let:
      others: "[d for d in range(self.rank) if d != dim % self.rank]"
    when: self.rank > 0
    cases:
      smaller-index:
        ops: [aten.gather]
        when: index.rank == self.rank and any(index.shape[d] != self.shape[d] for d in others)
        convert: stock(cropped(self, [index.shape[d] if d in others else -1 for d in range(self.rank)]))
      scalar-index:
        ops: [aten.gather, aten.index_select]
        when: index.rank == 0
        let:
          one_entry: stock(index=reshape(index, [1]))
        convert: one_entry if result.rank > 0 else reshape(one_entry, [])
      source:
        ops: [aten.scatter, aten.scatter_add]
        when: index.rank == self.rank and (src is None or src.rank == 0 or src.shape != index.shape)
        convert: >-
          stock(value=fill(index.shape, value, self.dtype)) if src is None
          else stock(src=reshape(src, [1] * index.rank)) if src.rank == 0
          else stock(src=cropped(src, index.shape))
    verdict: repair
    reason: its operands are cut or reshaped to agree with its index, as MIL requires
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.gather(x, 1, i)", x: "f32[3,4]", i: [[0, 3], [2, 2]], fires: smaller-index}
      - {call: "aten.index_select(x, 1, i)", x: "f32[3,4]", i: 2, fires: scalar-index}
      - {call: "aten.scatter(x, 1, i, 2)", x: "f32[2,4]", i: [[0], [3]], fires: source}
      - {call: "aten.scatter_add(x, 1, i, s)", x: "f32[2,4]", i: [[0], [3]], s: "f32[2,3]", fires: source}
      - {call: "aten.scatter_add(x, 0, i, s)", x: "f32[3]", i: [1], s: "f32[]", fires: source}
      - {call: "aten.gather(x, 1, i)", x: "f32[2,4]", i: [[0, 3], [2, 2]], fires: false, near: [smaller-index, scalar-index]}
      - {call: "aten.scatter_add(x, 1, i, s)", x: "f32[2,4]", i: [[0], [3]], s: "f32[2,1]", fires: false, near: source}

  - id: scatter-operands
    summary: scatter converts wrongly with these operands
    ops: [aten.scatter.src, aten.scatter.value, aten.scatter_add]
    cases:
      smaller-index:
        when: >-
          self.rank > 0 and (index.rank != self.rank
          or any(index.shape[d] != self.shape[d] for d in range(self.rank) if d != dim % self.rank))
        reason: the index, {index.shape}, does not span the data, {self.shape}, in the other dims
    verdict: cpu
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.scatter(x, 1, i, s)", x: "f32[3,4]", i: [[0], [3]], s: "f32[2,1]", fires: smaller-index}
      - {call: "aten.scatter_add(x, 0, i, x)", x: "f32[2]", i: "const i64[2] = 1", fires: false, near: smaller-index}

  - id: diagonal
    summary: the converter of diagonal returns a masked matrix, not the diagonal
    ops: [aten.diagonal]
    cases:
      static:
        when: static([self.shape[dim1], self.shape[dim2]])
        help: fix=True converts it as a strided slice.
        convert: diagonal(self, offset, dim1, dim2, result.shape[-1])
      dynamic: not static([self.shape[dim1], self.shape[dim2]])
    verdict: cpu
    fixed: converted as a strided slice, since the stock converter returns a masked matrix
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/11718"}]
    examples:
      - {call: "aten.diagonal(x)", x: "f32[4,4]", fires: static}
      - {call: "aten.diagonal(x, -1, 2, 0)", x: "f32[4,2,3]", fires: static}
      - {call: "aten.diagonal(x)", x: "f32[5..9,4]", fires: dynamic}
      - {call: "aten.trace(x)", x: "f32[4,4]", fires: false}

  - id: tile-repeats
    summary: the converter of tile needs one constant repeat for each dim, or fewer
    ops: [aten.tile]
    when: len(dims) > self.rank or len(dims) == 0 or not static(dims)
    verdict: decompose
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.tile(x, [2, 2])", x: "f32[3]"}
      - {call: "aten.tile(x, [2])", x: "f32[3,2]", fires: false}

  - id: roll-backwards-dynamic
    summary: >-
      a negative roll along a dynamic axis needs a modulo at run time, whose sign is reported to differ on devices
    ops: [aten.roll]
    let:
      # The forward shifts are made first. The backward ones are forward shifts of the reversed tensor.
      rolled: stock(shifts=[max(shift, 0) for shift in shifts]) if any(shift > 0 for shift in shifts) else self
      axes: sorted(distinct(dim_list(dims or None, self.rank)))
    when: >-
      static(shifts) and (any(shift < 0 and not static(self.shape[d]) for shift, d in zip(shifts, dims))
      or len(dims) == 0 and shifts[0] < 0 and not static(self.shape))
    verdict: repair
    reason: rolling the reversed tensor forwards needs no negative remainder
    convert: >-
      mil.reverse(x=stock(mil.reverse(x=rolled, axes=axes), shifts=[max(-shift, 0) for shift in shifts]), axes=axes)
    evidence: [{grade: reported, source: "https://github.com/apple/coremltools/commit/e884c64709825797c4e2cf6061101405eb893dc1"}]
    examples:
      - {call: "[aten.roll(x, [-2], [1]), aten.roll(x, [-3])]", x: "f32[2,4..9]"}
      - {call: "aten.roll(x, [1, -5], [0, -1])", x: "f32[3,4..9]"}
      - {call: "aten.roll(x, [2], [1])", x: "f32[2,4..9]", fires: false}

  - id: flip-nothing
    summary: the converter of flip fails on an empty list of dims
    ops: [aten.flip]
    when: len(dims) == 0
    verdict: repair
    reason: it flips no dim, so its input is passed on
    convert: self
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.cos(aten.flip(x, []))", x: "f32[3]"}
      - {call: "aten.flip(x, [0])", x: "f32[3]", fires: false}

  - id: masked-scatter
    summary: coremltools has no converter for masked_scatter
    match: ["masked_scatter(_, expand(narrow, ...), _)", "masked_scatter(_, narrow, _)"]
    let:
      # A mask that is constant along the last axis, as for image tokens, selects entire rows.
      by_rows: >-
        narrow.rank > 0 and result.rank > 1 and static([narrow.shape[-1], result.shape[-1]] + source.shape)
        and narrow.shape[-1] == 1 and source.numel % result.shape[-1] == 0
    when: not source.data_dependent and (not static(source.shape) or source.numel > 0)
    verdict: repair
    reason: each masked position gathers its source element, indexed by a cumulative sum of the mask
    replace: masked_scatter(self, narrow if by_rows else mask, source, by_rows=by_rows)
    examples:
      - {call: "aten.masked_scatter(x, aten.expand(m, [3, 2]), s)", x: "f32[3,2]", m: [[false], [true], [true]], s: "f32[3,2]"}
      - {call: "aten.masked_scatter(x, m, s)", x: "i64[2,3]", m: [true, false, true], s: [70001, 2, 3, 4, 5]}
      - {call: "aten.masked_fill(x, m, 0.0)", x: "f32[3]", m: "bool[3]", fires: false}
