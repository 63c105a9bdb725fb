# yaml-language-server: $schema=../../schema/rules.schema.json
# Operands whose dtype torch promotes, but the converter does not.
format: 3
rules:
  - id: float-only-op
    summary: the MIL op takes only floats, and the converter does not cast its input
    ops: [aten.acos, aten.asin, aten.atan, aten.atanh, aten.cos, aten.cosh, aten.sin, aten.sinh, aten.tan, aten.tanh,
          aten.erf, aten.exp, aten.exp2, aten.expm1, aten.log1p, aten.sqrt, aten.rsqrt, aten.sigmoid, aten.softmax,
          aten.logsumexp, aten.mean]
    when: self.dtype not in FLOATS and result.dtype in FLOATS
    verdict: repair
    reason: the input is {self.dtype}, so it is cast to float first
    convert: stock(cast(self, 'float32'))
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/1f099c1665ce55498228c296a1d454cb6583748b"}]
    examples:
      - {call: "aten.sin(x)", x: "bool[4]"}
      - {call: "aten.erf(x)", x: "i64[4]"}
      - {call: "aten.sin(x)", x: "f32[4]", fires: false}

  - id: integer-has-nothing-to-do
    summary: MIL's rounding and relu ops take only floats
    ops: [aten.round.default, aten.floor, aten.ceil, aten.relu, aten.relu6, aten.nan_to_num]
    when: self.dtype not in FLOATS
    cases:
      unchanged: {ops: [aten.round.default, aten.floor, aten.ceil, aten.nan_to_num], convert: self}
      relu: {ops: [aten.relu], convert: "mil.maximum(x=cast(self, 'int32'), y=0)"}
      relu6: {ops: [aten.relu6], convert: "mil.minimum(x=mil.maximum(x=cast(self, 'int32'), y=0), y=6)"}
    verdict: repair
    reason: its integers are passed on or clamped, since MIL's op takes only floats
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.round(x)", x: [1, -70001], fires: unchanged}
      - {call: "aten.relu(x)", x: [70001, -3], fires: relu}
      - {call: "aten.relu6(x)", x: [9, -3, 2], fires: relu6}
      - {call: "aten.mul(aten.relu(aten._to_copy(x, dtype='int8')), 0.5)", x: [100, -3], fires: relu}
      - {call: "aten.mul(aten.relu6(aten._to_copy(x, dtype='uint8')), 0.5)", x: [200, 3], fires: relu6}
      - {call: "aten.mul(x, aten.relu(w))", x: "f32[2]", w: "const i16[2] = [-3, 300]", target: 15, fires: relu}
      - {call: "aten.round(x)", x: "f32[4]", fires: false, near: unchanged}
      - {call: "aten.relu6(aten.relu(x))", x: "f32[4]", fires: false, near: [relu, relu6]}

  - id: mixed-operands
    summary: the converter does not promote the operands as torch does
    ops: [aten.true_divide, aten.pow, aten.square, aten.mse_loss, aten.stack, aten.hstack, aten.copy,
          aten.select_scatter, aten.slice_scatter]
    cases:
      arithmetic:
        ops: [aten.true_divide, aten.pow, aten.mse_loss]
        when: >-
          any(a.dtype != result.dtype for a in args[:2])
          and (node.op != 'aten.pow' or any(a.dtype == 'bool' for a in args[:2]))
        convert: stock(cast(args[0], result.dtype) + 0, cast(args[1], result.dtype) + 0)
      square: {ops: [aten.square], when: self.dtype == 'bool', convert: self}
      list:
        ops: [aten.stack, aten.hstack]
        when: any(t.dtype != result.dtype for t in tensors)
        convert: stock(cast(tensors, result.dtype))
      source:
        ops: [aten.copy, aten.select_scatter, aten.slice_scatter]
        when: src.dtype != self.dtype
        convert: stock(src=cast(src, self.dtype))
    verdict: repair
    reason: its operands are cast to the dtype that torch promotes them to
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.true_divide(a, x)", a: "bool[4]", x: "i64[4]", fires: arithmetic}
      - {call: "aten.square(a)", a: "bool[4]", fires: square}
      - {call: "aten.hstack([x, i])", x: "f32[4]", i: "i64[4]", fires: list}
      - {call: "aten.mul(aten.copy(i, x), 3)", x: [1.5, 2.5], i: [3, 3], fires: source}
      - {call: "aten.slice_scatter(x, i, 0, 1, 3)", x: "f32[4]", i: [3, 5], fires: source}
      - {call: "aten.square(aten.true_divide(x, x))", x: "f32[4]", fires: false, near: [arithmetic, square]}
      - {call: "aten.stack([x, aten.copy(x, x)])", x: "f32[4]", fires: false, near: [list, source]}

  - id: float-only-converter
    summary: the converter handles this op only in floating point
    ops: [aten.eye, aten.linspace, aten.im2col, aten.col2im, aten.pixel_shuffle, aten.pixel_unshuffle, aten.einsum,
          aten.trace, aten.reflection_pad1d, aten.reflection_pad2d, aten.replication_pad1d, aten.replication_pad2d,
          aten.linalg_vecdot, aten.outer, aten.dot]
    when: any(t.dtype not in FLOATS for t in tensors_used if not t.is_size)
    verdict: decompose
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.pixel_shuffle(x, 2)", x: "i64[1,4,2,2]"}
      - {call: "aten.pixel_shuffle(x, 2)", x: "f32[1,4,2,2]", fires: false}

  - id: float-only-kernel
    summary: MIL's pooling, convolution and resize ops take only floats
    ops: [MAX_POOLS, AVERAGE_POOLS, CONVOLUTIONS, aten.upsample_nearest2d, aten.upsample_bilinear2d]
    when: result.dtype not in FLOATS
    verdict: cpu
    help: Cast the input to float.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.max_pool2d(x, [2, 2], [2, 2])", x: "i32[1,1,4,4]", ignore: max-pool-by-slices}
      - {call: "aten.max_pool2d(x, [2, 2], [2, 2])", x: "f32[1,1,4,4]", fires: false}
