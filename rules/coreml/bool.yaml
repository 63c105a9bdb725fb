# yaml-language-server: $schema=../../schema/rules.schema.json
# Bool tensors in ops that MIL defines for numbers.
format: 3
rules:
  - id: bool-min-max
    summary: MIL has no minimum or maximum of bools
    ops: [aten.min, aten.max, aten.amin, aten.amax, aten.minimum, aten.maximum]
    when: result.dtype == 'bool'
    verdict: cpu
    fixed: computed on 0 and 1, since MIL has no minimum or maximum of bools
    help: Use all(), any(), & or torch.logical_or, or pass fix=True.
    convert: stock(self=cast(self, 'int32'), other=cast(other, 'int32'))
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/pull/24317"}]
    examples:
      - {call: "aten.amax(x, [1])", x: "bool[3,2]"}
      - {call: "aten.minimum(x, y)", x: "bool[8]", y: "bool[8]"}
      - {call: "aten.max(x)", x: "bool[3]"}
      - {call: "aten.amax(x, [1])", x: "i32[3,2]", fires: false}

  - id: bool-as-number
    summary: the MIL op does not take bools
    ops: [aten.lt, aten.le, aten.gt, aten.ge, aten.gather, aten.index_select, aten.embedding, aten.roll, aten.sign,
          aten.isnan, aten.sort, aten.argsort, aten.scatter, aten.scatter_add, aten.select_scatter,
          aten.slice_scatter]
    when: args[0].dtype == 'bool'
    verdict: repair
    reason: bools are passed as 0 and 1
    convert: stock(cast(args[0], 'int32'), src=cast(cast(src, 'bool'), 'int32'), value=cast(cast(value, 'bool'), 'int32'))
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.gt(a, b)", a: "bool[8]", b: "bool[8]"}
      - {call: "aten.gather(a, 0, i)", a: "bool[4]", i: [3, 0]}
      - {call: "aten.argsort(a)", a: [true, false]}
      - {call: "aten.slice_scatter(aten.select_scatter(a, aten.select(b, 0, 0), 0, 3), b, 0, 1, 3)", a: "bool[4]", b: "bool[2]"}
      - {call: "aten.eq(a, b)", a: "bool[8]", b: "bool[8]", fires: false}

  - id: any-all-of-numbers
    summary: the converters of any and all truncate numbers to integers, and miss negative values
    ops: [aten.any, aten.all]
    cases:
      numbers:
        when: self.dtype not in ['bool', 'uint8']
        convert: stock(cast(self, self.dtype) != 0)
      bytes:
        when: self.dtype == 'uint8'
        reason: it is computed on bools and then cast, since torch returns bytes for bytes and the converter does not
        replace: aten._to_copy(stock(self != 0), dtype='uint8')
    verdict: repair
    reason: its numbers are compared with zero first, since the converter truncates them
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/d04321422823415e796b6f61532887ef7a9964a2"}]
    examples:
      - {call: "aten.any(x, 1)", x: [[0.25, 0.0], [0.0, 0.0], [0.0, -3.0]], fires: numbers}
      - {call: "aten.mul(aten.any(aten._to_copy(x, dtype='uint8'), 1), x)", x: [[0.0, 0.0], [2.0, 0.0]], fires: bytes}
      - {call: "aten.any(x, 1)", x: "bool[3,2]", fires: false, near: [numbers, bytes]}

  - id: bool-and-integer
    summary: the converter of & takes only bools
    ops: [aten.bitwise_and]
    let:
      number: cast(other if self.dtype == 'bool' else self, 'int32')
    when: (self.dtype == 'bool') != (other.dtype == 'bool')
    verdict: repair
    reason: a bool and an integer share only the lowest bit
    convert: cast(self if self.dtype == 'bool' else other, 'int32') * (number % 2)
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/pull/2668"}]
    examples:
      - {call: "aten.bitwise_and(a, i)", a: [true, true, true, false], i: [1, 2, -3, 1]}
      - {call: "aten.bitwise_and(a, a)", a: "bool[4]", fires: false}
