# yaml-language-server: $schema=../../schema/rules.schema.json
# Bitwise ops on integers, which MIL lacks.
format: 3
let:
  # The bits are taken apart along one more axis.
  has_bit_planes: result.dtype in ['int32', 'int64'] and result.rank < 5
rules:
  - id: integer-bitwise-and
    summary: MIL has no bitwise and of integers
    ops: [aten.bitwise_and]
    when: self.dtype != 'bool' and other.dtype != 'bool'
    cases:
      by-planes:
        when: has_bit_planes
        help: If both are masks, make them bool. fix=True converts it bit by bit, for values that fit in 32 bits.
        convert: bitwise_and(self, other)
      other: not has_bit_planes
    verdict: cpu
    fixed: computed one bit at a time, since MIL has no bitwise and of integers
    help: If both are masks, make them bool.
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/pull/2668"}]
    examples:
      - {call: "aten.bitwise_and(i, j)", i: [5, -7, 70001, -1], j: [3, 12, -70002, -9], fires: by-planes}
      - {call: "aten.bitwise_and(i, j)", i: "i32[1,1,1,1,4]", j: "i32[4]", fires: other}
      - {call: "aten.bitwise_and(a, j)", a: "bool[4]", j: "i32[4]", fires: false, near: by-planes}
      - {call: "aten.bitwise_and(a, j)", a: "bool[1,1,1,1,4]", j: "i32[4]", fires: false, near: other}

  - id: integer-bits
    summary: coremltools has no converter for |, ^ or a shift of integers
    ops: [aten.bitwise_or, aten.bitwise_xor, aten.bitwise_left_shift, aten.bitwise_right_shift]
    let:
      shared_bits: bitwise_and(self, other)
      factor: power_of_two(other)
    when: has_bit_planes
    cases:
      or: {ops: [aten.bitwise_or], convert: self - shared_bits + other}
      xor: {ops: [aten.bitwise_xor], convert: self - shared_bits + (other - shared_bits)}
      shift:
        ops: [aten.bitwise_left_shift, aten.bitwise_right_shift]
        when: other.constant and other.low >= 0 and other.high < 31
        convert: self * factor if node.op == 'aten.bitwise_left_shift' else self // factor
    verdict: cpu
    fixed: computed with arithmetic, since coremltools has no converter for it
    help: fix=True keeps it in Core ML, for values that fit in 32 bits.
    examples:
      - call: >-
          [aten.bitwise_or(i, j), aten.bitwise_xor(i, j), aten.bitwise_or(i, 12), aten.bitwise_left_shift(i, 3),
          aten.bitwise_right_shift(i, 2)]
        i: [5, -7, 70001, -1]
        j: [3, 12, -70002, -9]
        precision: fp16
        fires: [or, xor, shift]
      - call: "[aten.bitwise_or(a, a), aten.bitwise_xor(a, a), aten.bitwise_left_shift(i, 31)]"
        a: bool[4]
        i: [1, 0]
        fires: false
        near: [or, xor, shift]

  - id: shift-operators
    summary: the operators << and >> export as ops that have no converter and no portable kernel
    why: A shift by a number is arithmetic, which Core ML has. Any other becomes the op that has a kernel.
    ops: [aten.__lshift__, aten.__rshift__]
    let:
      is_left: node.op == 'aten.__lshift__'
      is_by_number: other.constant and other.rank == 0 and 0 <= other.value < bits(result.dtype) - 1
      scaled: self * 2 ** other.value if is_left else aten.div(self, 2 ** other.value, rounding_mode='floor')
      shifted: aten.bitwise_left_shift(self, other) if is_left else aten.bitwise_right_shift(self, other)
    when: result.dtype in INTS
    verdict: repair
    reason: replaced with a product, a division or a bitwise shift, since the operator's own op runs nowhere
    replace: scaled if is_by_number else shifted
    examples:
      - {call: "[aten.__lshift__(i, 3), aten.__rshift__(i, 2), aten.__rshift__(i, j)]", i: [5, -7, 70001], j: [0, 1, 9]}
      - {call: "aten.bitwise_left_shift(i, 3)", i: [5, -7, 70001], fires: false}

  - id: float-bits
    summary: neither Core ML nor ExecuTorch can reinterpret a float32 as an int32, so its bits are computed
    why: At float16 precision the value has been rounded before it gets here, so its bits would not be torch's.
    ops: [aten.view.dtype]
    applies: {precision: fp32}
    when: self.dtype == 'float32' and result.dtype == 'int32'
    verdict: repair
    reason: its bits are computed with arithmetic, since neither Core ML nor ExecuTorch can reinterpret a float32
    replace: reshape(float_bits(self), result.shape)
    examples:
      - {call: "aten.view.dtype(x, 'int32')", x: "f32[8] = [0.0, -0.0, 1.0, -1.9999999, 1.5e-38, 3.0e+38, -inf, 0.3]"}
      - {call: "aten.view(x, [2, 2])", x: "f32[4]", fires: false}
