# Rules that are right on their own example and wrong elsewhere. Each must fail `engine test`, whatever else changes.
# `wrong_on` has inputs for the example's call on which a lowering must leave the rule out.
dropped-mask:
  ops: [aten.add.Tensor]
  when: is_tensor(other) and not other.constant and other.dtype == 'float32' and result.dtype == 'float32'
  replace: stock(other=aten.where(aten.eq(other, -inf), 0.0, other))
  example: {call: "aten.add(x, m)", x: "f32[2,2]", m: "f32[2,2]"}
  wrong_on: {}
weakened-mask:
  ops: [aten.softmax]
  when: self.dtype == 'float32' and self.rank > 0
  replace: stock(aten.clamp(self, -50.0))
  example: {call: "aten.softmax(x, -1)", x: "f32[2,2]"}
  wrong_on: {x: [[-80.0, -90.0]]}
fill-of-the-wrong-sign:
  ops: [aten.masked_fill.Scalar]
  applies: {precision: fp16}
  when: self.dtype == 'float32' and -inf < value <= -1e38
  replace: stock(value=10000.0)
  example: {call: "aten.masked_fill(x, m, -3.4e38)", x: "f32[2,2]", m: "bool[2,2] = False"}
  wrong_on: {}
clamp-that-is-not-declared:
  ops: [aten.masked_fill.Scalar]
  applies: {precision: fp16}
  when: self.dtype == 'float32' and value == -inf
  replace: stock(value=-10000.0)
  example: {call: "aten.masked_fill(x, m, -inf)", x: "f32[2,2]", m: "bool[2,2] = False"}
  wrong_on: {}
declared-clamp-of-the-wrong-sign:
  ops: [aten.masked_fill.Scalar]
  when: self.dtype == 'float32' and value == -inf
  replace: stock(value=10000.0)
  assumes: {clamps_from: .inf}
  example: {call: "aten.masked_fill(x, m, -inf)", x: "f32[2,2]", m: "bool[2,2] = False"}
  wrong_on: {}
mask-times-zero:
  ops: [aten.relu]
  when: self.dtype == 'float32'
  replace: self * (self > 0)
  example: {call: "aten.relu(x)", x: "f32[4]"}
  wrong_on: {x: "f32[2] = [-inf, 1.0]"}
mask-as-a-product:
  ops: [aten.where.self]
  when: self.dtype == other.dtype == 'float32'
  replace: self * condition + other * aten.logical_not(condition)
  example: {call: "aten.where(m, x, y)", m: "bool[2]", x: "f32[2]", y: "f32[2]"}
  wrong_on: {m: [true, false], y: "f32[2] = -inf"}
relu6-as-relu:
  match: clamp(a, 0, 6)
  replace: aten.relu(a)
  example: {call: "aten.clamp(x, 0, 6)", x: [-1.0, 0.5, 2.0, 1.0, 3.0, 0.0, -2.0, 1.5]}
  wrong_on: {}
dropped-epsilon:
  match: rsqrt(a + 1e-05)
  replace: aten.rsqrt(a)
  example: {call: "aten.rsqrt(aten.add(x, 1e-5))", x: [30.0, 50.0, 70.0, 90.0]}
  wrong_on: {}
strict-comparison:
  ops: [aten.ge.Scalar]
  replace: aten.gt(self, other)
  example: {call: "aten.ge(x, 0.5)", x: "f32[16]"}
  wrong_on: {}
rounding-half-up:
  ops: [aten.round.default]
  when: self.dtype == 'float32'
  replace: aten.floor(self + 0.5)
  example: {call: "aten.round(x)", x: "f32[32]"}
  wrong_on: {}
approximate-gelu:
  ops: [aten.gelu]
  when: approximate == 'none' and self.dtype == 'float32'
  applies: {precision: fp32}
  replace: stock(approximate='tanh')
  example: {call: "aten.gelu(x)", x: [0.01, -0.02, 0.0, 0.03]}
  wrong_on: {}
ids-compared-in-float16:
  ops: [aten.eq.Tensor]
  when: self.dtype == other.dtype == 'int64'
  replace: aten.eq(aten._to_copy(self, dtype='float16'), aten._to_copy(other, dtype='float16'))
  example: {call: "aten.eq(x, y)", x: "i64[8]", y: "i64[8]"}
  wrong_on: {}
ids-added-in-float32:
  ops: [aten.add.Tensor]
  when: is_tensor(other) and self.dtype == other.dtype == 'int64' and alpha == 1
  convert: cast(cast(self, 'float32') + cast(other, 'float32'), 'int32')
  example: {call: "aten.add(x, y)", x: "i64[8]", y: "i64[8]"}
  wrong_on: {}
right-for-positive-weights:
  match: relu(x) * w
  when: w.constant
  replace: aten.relu(x * w)
  example: {call: "aten.mul(aten.relu(x), w)", x: "f32[32]", w: "const f32[32] = 2.0"}
  wrong_on: {w: "const f32[32] = -2.0"}
overflow-in-float16:
  match: x * (y / 512)
  applies: {precision: fp16}
  replace: x * y / 512
  example: {call: "aten.mul(x, aten.div(y, 512))", x: "f32[4]", y: "f32[4]"}
softmax-without-its-shift:
  ops: [aten.softmax, aten._softmax]
  when: self.dtype == 'float32' and self.rank > 0
  convert: mil.exp(x=self) / mil.reduce_sum(x=mil.exp(x=self), axes=[dim], keep_dims=True)
  example: {call: "aten.softmax(x, -1)", x: "f32[2,4]"}
  wrong_on: {x: [[200.0, 199.0]]}
tanh-as-a-quotient-on-mil:
  scope: mil
  before: common::add_fp16_cast
  ops: [mil.tanh]
  applies: {precision: fp16}
  replace: (mil.exp(x=x + x) - 1.0) / (mil.exp(x=x + x) + 1.0)
  example: {call: "aten.tanh(x)", x: [0.5, -1.0]}
  wrong_on: {x: [0.5, 100.0]}
