# yaml-language-server: $schema=../../schema/rules.schema.json
# Activations and softmax.
format: 3
rules:
  - id: gelu-tanh
    summary: the converter ignores gelu's approximate argument
    ops: [aten.gelu]
    when: approximate == "tanh"
    verdict: repair
    reason: converted in tanh mode, which the stock converter drops
    convert: mil.gelu(x=self, mode="TANH_APPROXIMATION")
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.gelu(x, approximate='tanh')", x: [-2.7, -2.0, 0.5]}
      - {call: "aten.gelu(x)", x: "f32[4]", fires: false}

  - id: elu-scales
    summary: the converter of elu ignores scale and input_scale, and fails on an integer alpha
    ops: [aten.elu]
    when: not is_float(alpha) or not written('alpha') or scale != 1 or input_scale != 1
    verdict: repair
    reason: converted with its scale, input_scale and a float alpha, which the stock converter mishandles
    convert: scaled_elu(self, alpha, scale, input_scale)
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.elu(x)", x: "f32[8]"}
      - {call: "aten.elu(x, 0.5, 2.0, 3.0)", x: "f32[8]"}
      - {call: "aten.elu(x, 0.0, 1.0, -2.5)", x: "f32[2] = [3.0, -24.0]", precision: fp16}
      - {call: "aten.elu(x, 0.01, 1.0, -2.0)", x: "f32[2] = [3.0, -6.0]", precision: fp16}
      - {call: "aten.elu(x, 0.5)", x: "f32[8]", fires: false}

  - id: integer-slope
    summary: the converter of leaky_relu fails on a slope written as an integer
    ops: [aten.leaky_relu]
    when: is_int(negative_slope)
    verdict: repair
    reason: its slope is passed as a float, since the converter fails on an integer
    convert: stock(negative_slope=float(negative_slope))
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.leaky_relu(x, 2)", x: "f32[8]"}
      - {call: "aten.leaky_relu(x, 2.0)", x: "f32[8]", fires: false}

  - id: threshold-value
    summary: the converter of threshold adds a correction that fails for integers and for infinite values
    ops: [aten.threshold]
    when: self.dtype != 'float32' or not is_float(threshold) or not is_float(value) or abs(value) > 1000
    verdict: repair
    reason: converted as a select, since the converter's arithmetic fails for integers and infinities
    convert: where(self <= cast(threshold, self.dtype), cast(value, self.dtype), self)
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.threshold(x, 0, 5)", x: "f32[8]"}
      - {call: "aten.threshold(x, 0.5, 2.0)", x: "f32[8]", fires: false}

  - id: prelu-layout
    summary: MIL's prelu needs a constant slope, and supports per-channel slopes only at rank 4
    ops: [aten.prelu]
    when: not weight.constant or self.rank < 2 or self.rank != 4 and weight.numel != 1 or not static(self.shape[1])
    verdict: repair
    reason: converted as a select, since MIL's prelu does not take this slope
    convert: where(self > 0, self, self * reshape(weight, [] if self.rank < 2 else [-1] + [1] * (self.rank - 2)))
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/40787293e8299ce559cbfe780b2c48d8cdd9d6eb"}]
    examples:
      - {call: "aten.prelu(x, w)", x: "f32[1,4,6]", w: "const f32[4]"}
      - {call: "aten.prelu(x, w)", x: "f32[2,2..5]", w: "f32[2..5]"}
      - {call: "aten.prelu(x, w)", x: "f32[1,4,2,3]", w: "const f32[4]", fires: false}

  - id: hardswish-of-constant
    summary: constant folding of hardswish overwrites its input constant
    ops: [aten.hardswish]
    when: self.constant
    verdict: decompose
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.add(aten.mul(x, aten.hardswish(c)), c)", x: "f32[2]", c: "const f32[2] = [-5.0, 1.0]"}
      - {call: "aten.hardswish(x)", x: "f32[2]", fires: false}

  - id: softplus-threshold
    summary: the converter of softplus ignores threshold, which matters when the threshold is low
    ops: [aten.softplus]
    when: threshold < 15
    verdict: repair
    reason: its input is passed through above the threshold, which the stock converter ignores
    convert: where(self * beta > threshold, self, stock())
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/e5c477fffc27eadb6b8675bb43f47227e516dae4"}]
    examples:
      - {call: "aten.softplus(x, 1.0, 1.0)", x: [-1.0, 0.5, 1.2, 3.0]}
      - {call: "aten.softplus(x)", x: "f32[4]", fires: false}

  - id: softplus-float16
    summary: float16 softplus, also inside mish, is reported to fail above 10 on the Neural Engine
    ops: [aten.softplus, aten.mish]
    applies: {precision: fp16}
    let:
      z: self if beta is None else self * beta
      # In this form the argument of softplus is never positive. A log of 1 + exp would round small results to zero.
      rounded_corner: mil.softplus(x=-abs(z))
      # This is relu(z) / beta, without the product, which may overflow.
      ramp: mil.relu(x=self) if beta is None or beta > 0 else mil.minimum(x=self, y=0.0)
    verdict: repair
    reason: built so that softplus gets no positive value, since it is reported to fail above 10 in float16
    convert: self * mil.tanh(x=ramp + rounded_corner) if beta is None else ramp + rounded_corner / beta
    evidence:
      - {grade: reported, source: "https://github.com/apple/coremltools/commit/e5c477fffc27eadb6b8675bb43f47227e516dae4"}
      - {grade: reported, source: "https://github.com/apple/coremltools/commit/8461e3470339638296af04b7324cf65c464b612c"}
    examples:
      - {call: "aten.softplus(x, 2.0)", x: [-18.0, 0.5, 18.0]}
      - {call: "aten.softplus(x, 300.0)", x: [0.01, 600.0]}
      - {call: "aten.mish(x)", x: [-40.0, -0.5, 40.0]}
      - {call: "aten.mish(x)", x: [-10.8, -15.6]}
      - {call: "aten.softplus(x)", x: "f32[4]", precision: fp32, fires: false}

  - id: log-softmax-underflow
    summary: log_softmax is converted as log(softmax), which loses small classes to underflow
    ops: [aten.log_softmax, aten._log_softmax]
    verdict: repair
    reason: converted as x - logsumexp(x), since log(softmax) loses small classes to underflow
    convert: log_softmax(self, dim, in_float16=precision == 'fp16')
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/commit/42b8300b540bffe35103be6dba668383858ae064"}]
    examples:
      - {call: "aten.log_softmax(x, -1)", x: [[30.0, 0.0, -5.0, 2.0]], precision: fp16}
      - {call: "aten.softmax(x, -1)", x: "f32[1,4]", fires: false}
