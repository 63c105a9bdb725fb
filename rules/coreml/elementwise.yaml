# yaml-language-server: $schema=../../schema/rules.schema.json
# Element-wise ops whose converter uses the wrong formula.
format: 3
rules:
  - id: acosh-asinh
    summary: the converters of acosh and asinh call MIL ops that do not exist
    ops: [aten.acosh, aten.asinh]
    cases:
      acosh: {ops: [aten.acosh], convert: acosh(self)}
      asinh: {ops: [aten.asinh], convert: asinh(self)}
    verdict: cpu
    fixed: built from logarithms, since the stock converter calls a MIL op that does not exist
    help: fix=True converts it through log and sqrt.
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/11712"}]
    examples:
      - {call: "aten.acosh(x)", x: "f32[4] = [1.0, 1.5, 20.0, 900.0]", fires: acosh}
      - {call: "aten.asinh(x)", x: "f32[4] = [-900.0, -0.5, 0.0, 3.0]", fires: asinh}
      - {call: "aten.mul(aten.asinh(x), 1000)", x: "f32[3] = [-0.0003, 0.002, 0.0001]", precision: fp16, fires: asinh}
      - {call: "aten.cosh(x)", x: "f32[4]", fires: false}

  - id: add-sub-alpha
    summary: the converter of add and sub does not apply alpha
    ops: [aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar]
    let:
      # A sum of bools is a logical or, so its terms must not cancel.
      factor: abs(alpha) if result.dtype == 'bool' else alpha
    when: alpha != 1
    verdict: cpu
    fixed: its second operand is multiplied by alpha first, since the converter handles only an alpha of 1
    reason: alpha is {alpha}, and the converter handles only 1
    help: Write x + alpha * y, or pass fix=True.
    convert: stock(other=cast(other, result.dtype) * factor, alpha=1)
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/11687"}]
    examples:
      - {call: "aten.add(x, y, alpha=3)", x: "f32[4]", y: "f32[4]"}
      - {call: "aten.sub(x, y, alpha=-2)", x: "i64[4]", y: "i64[4]"}
      - {call: "aten.add(x, x, alpha=-1)", x: [true, false]}
      - {call: "aten.add(x, y, alpha=1)", x: "f32[4]", y: "f32[4]", fires: false}

  - id: rsub-alpha
    summary: the converter of rsub does not apply alpha
    ops: [aten.rsub]
    when: alpha != 1
    verdict: repair
    reason: converted with its alpha, which the stock converter drops
    convert: cast(other, result.dtype) - cast(self, result.dtype) * alpha
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.rsub(x, y, alpha=2)", x: "f32[4]", y: "f32[4]"}
      - {call: "aten.rsub(x, 1.0)", x: "f32[4]", fires: false}

  - id: hidden-epsilon
    summary: MIL adds an epsilon to the input, which is wrong near zero
    ops: [aten.reciprocal, aten.rsqrt, aten.log, aten.log2, aten.log10]
    let:
      x: cast(self, 'float32')
      natural: mil.log(x=x, epsilon=0.0)
    cases:
      reciprocal: {ops: [aten.reciprocal], convert: 1 / x}
      rsqrt: {ops: [aten.rsqrt], convert: "mil.rsqrt(x=x, epsilon=0.0)"}
      log: {ops: [aten.log], convert: natural}
      log2: {ops: [aten.log2], convert: natural * 1.4426950408889634}
      log10: {ops: [aten.log10], convert: natural * 0.4342944819032518}
    verdict: repair
    reason: converted without the epsilon that MIL adds, which is wrong near zero
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/375ce908fa5a6381e9ad003dda026183f6c3bebf"}]
    examples:
      - {call: "aten.reciprocal(x)", x: "f32[3] = [0.0002, -0.0003, 0.5]", fires: reciprocal}
      - {call: "aten.rsqrt(x)", x: "f32[2] = [0.0, 4.0]", fires: rsqrt}
      - {call: "aten.log(x)", x: "f32[2] = [0.0, 4.0]", fires: log}
      - {call: "aten.log2(x)", x: "f32[2] = [0.0, 4.0]", fires: log2}
      - {call: "aten.log10(x)", x: "f32[2] = [0.0, 4.0]", fires: log10}
      - {call: "aten.rsqrt(aten.add(aten.mul(x, x), aten.mul(x, x)))", x: [1.0e-7, 3.0e-6], fires: rsqrt}
      - {call: "aten.sqrt(x)", x: "f32[2] = [0.0, 4.0]", fires: false}

  - id: atan2-axes
    summary: the converter of atan2 gives 0 on the negative x axis, where the angle is pi
    ops: [aten.atan2]
    verdict: repair
    reason: converted so that the negative x axis gives pi, where the stock converter gives 0
    convert: atan2(self, other)
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/c6dbc42d48ddcc56bf3ec38d17e2d27e69757ea8"}]
    examples:
      - {call: "aten.atan2(y, x)", y: [0.0, 0.0, 2.0, -2.0, -1.0], x: [-0.5, 0.0, -1.0, 0.0, 3.0]}
      - {call: "aten.atan2(y, x)", y: "f32[2] = [-inf, inf]", x: "f32[2] = [-inf, inf]"}
      - {call: "aten.atan(x)", x: "f32[4]", fires: false}

  - id: power-of-two
    summary: the runtime is reported to compute 2 ** x as x ** 2
    ops: [aten.pow]
    when: self.constant and self.numel == 1 and not exponent.constant and self.low == 2 and result.dtype in FLOATS
    verdict: repair
    reason: converted as exp2, since the runtime is reported to compute 2 ** x as x ** 2
    convert: mil.exp2(x=cast(exponent, 'float32')) * (cast(self, 'float32') / 2)
    evidence: [{grade: reported, source: "https://github.com/apple/coremltools/commit/8b7d565a11f54bab5d8219670e3ffc3117514968"}]
    examples:
      - {call: "aten.pow(2.0, x)", x: "f32[4]"}
      - {call: "aten.pow(x, 2.0)", x: "f32[4]", fires: false}

  - id: clamp-bounds
    summary: the converters of clamp mishandle mixed dtypes, omitted bounds and a lower bound above the upper bound
    ops: [aten.clamp, aten.clip, aten.clamp_min, aten.clamp_max, aten.hardtanh]
    let:
      low: min_val if min is None else min
      high: max_val if max is None else max
      x: cast(self, result.dtype) + 0
      raised: x if low is None else mil.maximum(x=x, y=cast(cast(low, result.dtype), x.dtype))
    when: >-
      self.dtype != 'float32' or any(b is not None and not is_float(b) for b in [low, high])
      or node.op == 'aten.hardtanh' and not written('max_val')
      or low is not None and high is not None and low >= high
    verdict: repair
    reason: converted as a maximum and a minimum, since the stock converter mishandles these bounds
    convert: raised if high is None else mil.minimum(x=raised, y=cast(cast(high, result.dtype), x.dtype))
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.clamp_min(x, 0)", x: "f32[6]"}
      - {call: "aten.clamp(x, 1)", x: "i64[3] = [0, 4097, 70001]", precision: fp16}
      - {call: "aten.clamp(x, a, b)", x: "f32[8]", a: "f32[8]", b: "f32[8]"}
      - {call: "aten.hardtanh(x)", x: "f32[6]"}
      - {call: "[aten.clamp(x, -0.5, 0.5), aten.clamp(x, None, 0.5), aten.clamp(x, 0.5)]", x: "f32[6]", fires: false}

  - id: select-shape
    summary: MIL's select takes its shape from its two branches, and the converters do not always broadcast them
    ops: [aten.where.self, aten.where.Scalar, aten.masked_fill]
    cases:
      where:
        ops: [aten.where.self, aten.where.Scalar]
        when: result.rank == 0 or not static(result.shape) and self.shape != result.shape and other.shape != result.shape
        convert: where(condition, self, other)
      masked-fill:
        ops: [aten.masked_fill]
        when: self.shape != result.shape
        convert: where(mask, cast(value, self.dtype), self)
    verdict: repair
    reason: its operands are broadcast first, since MIL's select takes its shape from its two branches
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.where(c, x, y)", c: "bool[]", x: "f32[]", y: "f32[]", fires: where}
      - {call: "aten.where(c, x, y)", c: "bool[4..9,2]", x: "f32[]", y: "f32[2]", fires: where}
      - {call: "aten.masked_fill(x, c, 2.0)", c: "bool[3,2]", x: "f32[2]", fires: masked-fill}
      - {call: "aten.where(c, x, y)", c: "bool[2]", x: "f32[]", y: "f32[]", fires: false, near: where}
      - {call: "aten.masked_fill(x, c, 2.0)", c: "bool[2]", x: "f32[3,2]", fires: false, near: masked-fill}
