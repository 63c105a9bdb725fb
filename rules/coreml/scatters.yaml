# yaml-language-server: $schema=../../schema/rules.schema.json
# Scatters along an axis. Those that reduce have neither a converter nor a portable kernel.
format: 3
let:
  has_mil_mode: >-
    include_self and reduce in ['prod', 'amax', 'amin'] and self.dtype != 'bool' and self.rank == index.rank == src.rank > 0
rules:
  - id: scatter-by-offsets
    summary: MIL's scatter needs to know that the other dims of its data and its index are equal, and cannot if they are computed
    ops: [aten.scatter.src, aten.scatter.value, aten.scatter_add]
    when: self.rank > 1 and self.rank == index.rank and self.dtype != 'bool' and not static(self.shape + index.shape)
    verdict: repair
    reason: where MIL cannot compare its dynamic sizes, it scatters into the flattened data
    convert: scattered(self, dim, index, value if src is None else src, 'add' if node.op == 'aten.scatter_add' else 'update')
    evidence: [{grade: reproduced}]
    examples:
      - call: aten.scatter(aten.cat([x, x]), 1, aten.ones_like(aten.cat([x, x]), dtype='int64'), 2.0)
        x: f32[2..9,3]
      - call: aten.scatter_add(aten.zeros_like(x), 0, aten.expand(aten.unsqueeze(i, 1), [-1, 3]), aten.index(x, [i]))
        x: f32[2..9,3]
        i: i64[3..20] = 1
      - call: >-
          [[aten.scatter_add(aten.ones_like(x), 1, i, x), aten.scatter(x, 1, i, aten.full_like(x, 3.0)), aten.scatter(x, 1, i, 2.0)]
          for i in [aten.ones_like(x, dtype='int64')]]
        x: f32[2..9,3]
      - {call: "aten.scatter_add(x, 1, i, s)", x: "f32[2,3]", i: "i64[2,1] = 1", s: "f32[2,1]", fires: false}

  - id: scatter-add-folded
    summary: coremltools folds a scatter_add of constants as an overwrite
    why: Its data and its source may become constants only in MIL, as the result of ones_like does.
    ops: [aten.scatter_add]
    when: >-
      index.constant and self.rank == index.rank > 0 and self.dtype != 'bool'
      and all(t.constant or t.is_computed for t in [self, src])
    verdict: repair
    reason: if all its operands are constants in MIL, it is folded as a sum
    convert: scattered(self, dim, index, src, 'add')
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/737e2e33a4ef7dca8fde71e06beaf4cc7845d907"}]
    examples:
      - {call: "aten.add(x, aten.scatter_add(c, 0, i, c))", x: "f32[2]", c: "const f32[2]", i: "const i64[2] = 1"}
      - {call: "aten.scatter_add(x, 0, i, x)", x: "f32[2]", i: "const i64[2] = 1", fires: false}

  - id: scatter-reduce
    summary: scatter_reduce has no converter, but MIL's scatter can multiply, or keep the larger or smaller value
    ops: [aten.scatter_reduce.two]
    let:
      updates: cropped(src, index.shape)
    when: has_mil_mode
    verdict: repair
    reason: it is converted as MIL's scatter_along_axis
    convert: scattered(self, dim, index, updates, 'mul' if reduce == 'prod' else 'max' if reduce == 'amax' else 'min')
    examples:
      - call: "[aten.scatter_reduce(x, 1, i, s, how) for how in ['prod', 'amax', 'amin']]"
        x: f32[2,3]
        i: &repeated [[0, 2], [1, 1]]
        s: f32[2,2]
      - {call: "aten.scatter_reduce(x, 0, i, s, 'amax')", x: [70001, -5, 3], i: [1, 1], s: [-7, 16777217]}
      - {call: "aten.scatter_reduce(x, 1, aten.ones_like(x, dtype='int64'), x, 'amin')", x: "f32[2..9,3]"}
      - {call: "aten.scatter_add(x, 1, i, s)", x: "f32[2,3]", i: *repeated, s: "f32[2,2]", fires: false}

  - id: scatter-reduce-forms
    summary: MIL's scatter takes no mean, always includes the data's own values, and needs an index that spans the data
    ops: [aten.scatter_reduce.two, aten.scatter.reduce, aten.scatter.value_reduce, aten.index_reduce]
    cases:
      scatter-reduce:
        ops: [aten.scatter_reduce.two]
        let:
          sizes: "[[self.shape[d], index.shape[d]] for d in range(self.rank) if d != dim % self.rank] + zip(src.shape, index.shape)"
        when: not has_mil_mode or not all(static(a == b) and a == b for a, b in sizes) or largest(index.numel) == 0
        replace: scatter_reduced(self, dim, index, src, reduce, include_self)
      scatter:
        ops: [aten.scatter.reduce, aten.scatter.value_reduce]
        replace: scatter_reduced(self, dim, index, value if src is None else src, 'sum' if reduce == 'add' else 'prod', True)
      index-reduce:
        ops: [aten.index_reduce]
        let:
          along: reshape(index, [-1 if d == dim % source.rank else 1 for d in range(source.rank)])
        replace: scatter_reduced(self, dim, broadcast(along, source.shape), source, reduce, include_self)
    verdict: repair
    reason: it is built from scatters that MIL has
    examples:
      - call: "[aten.scatter_reduce(x, 1, i, s, how, include_self=False) for how in ['sum', 'prod', 'amax', 'mean']]"
        x: f32[3,3]
        i: *repeated
        s: f32[2,4]
        fires: scatter-reduce
      - {call: "aten.scatter_reduce(x, 0, i, s, 'mean')", x: [70001, -5, 3], i: [1, 1], s: [-7, 2], fires: scatter-reduce}
      - {call: "aten.scatter(x, 1, i, 3.0, reduce='multiply')", x: "f32[2,3]", i: *repeated, fires: scatter}
      - {call: "aten.index_reduce(x, 0, i, s, 'amin', include_self=False)", x: "f32[3,2]", i: [2, 2], s: "f32[2,2]", fires: index-reduce}
      - {call: "aten.scatter_reduce(x, 1, i, s, 'amax')", x: "f32[2,3]", i: *repeated, s: "f32[2,2]", fires: false, near: scatter-reduce}
