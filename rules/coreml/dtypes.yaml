# yaml-language-server: $schema=../../schema/rules.schema.json
# Dtypes that Core ML lacks, or has only inside a model.
format: 3
rules:
  - id: bfloat16
    summary: Core ML has no bfloat16
    why: The runtime cannot pass it to or from a delegate either, so with fix, input and output casts stay on the CPU.
    ops: ["*"]
    when: any(t.dtype == 'bfloat16' for t in tensors_used)
    verdict: cpu
    reason: it reads or produces bfloat16, which Core ML does not have
    help: fix=True (--fix) leaves only the casts of inputs and outputs outside. Exporting model.float() leaves nothing.
    widen: bfloat16
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.mul(x, x)", x: "bf16[4]"}
      - {call: "aten.mul(x, x)", x: "f16[4]", fires: false}

  - id: foreign-dtype
    summary: coremltools cannot read this dtype
    ops: ["*"]
    let:
      foreign: "['uint16', 'uint32', 'uint64', 'float8_e4m3fn', 'float8_e5m2']"
    when: any(t.dtype in foreign for t in tensors_used)
    verdict: cpu
    help: Use int32 or float16.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten._to_copy(x, dtype='float32')", x: "u16[4]"}
      - {call: "aten._to_copy(x, dtype='float32')", x: "i32[4]", fires: false}

  - id: 8-bit-input
    summary: a Core ML model cannot take a uint8 or int8 tensor
    scope: boundary
    when: enters and value.dtype in ['uint8', 'int8']
    verdict: cpu
    reason: it reads `{value.name}`, which is {value.dtype}, and Core ML cannot take that as an input
    help: Cast the tensor to float before it reaches the model, or as the model's first step.
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/pull/24317"}]
    examples:
      - {call: "aten.cos(aten._to_copy(x, dtype='float32'))", x: "u8[4]"}
      - {call: "aten.mul(x, aten._to_copy(w, dtype='float32'))", x: "f32[4]", w: "const u8[4]", fires: false}

  - id: narrow-integer-output
    summary: a Core ML model cannot return an int8 or int16 tensor
    scope: boundary
    when: leaves and value.dtype in ['int8', 'int16']
    verdict: cpu
    reason: its result `{value.name}` is {value.dtype}, and Core ML cannot return that
    help: Return int32 or float, and narrow it afterwards.
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/pull/24317"}]
    examples:
      - {call: "aten._to_copy(aten.abs(x), dtype='int8')", x: "f32[4]"}
      - {call: "aten._to_copy(aten.abs(x), dtype='int16')", x: "f32[4]"}
      - {call: "aten._to_copy(aten.abs(x), dtype='int32')", x: "f32[4]", fires: false}

  - id: narrow-integer-arithmetic
    summary: MIL has no arithmetic on 8-bit or 16-bit integers
    ops: [aten.add, aten.sub, aten.rsub, aten.mul, aten.neg, aten.abs, aten.pow, aten.floor_divide, aten.remainder,
          aten.div.Tensor_mode, aten.bitwise_not, aten.minimum, aten.maximum, aten.clamp, aten.sum, aten.cumsum,
          aten.mm, aten.bmm, aten.matmul]
    when: result.dtype in ['uint8', 'int8', 'int16']
    verdict: cpu
    reason: its result is {result.dtype}, and MIL would not wrap it on overflow as torch does
    help: Compute in int32 or float.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "[aten._to_copy(aten.mul(y, y), dtype='float32') for y in [aten._to_copy(x, dtype='uint8')]]", x: [3.0, 100.0]}
      - {call: "aten.mul(x, x)", x: "i32[4]", fires: false}

  - id: narrow-integer-operand
    summary: the MIL op does not take 8-bit or 16-bit integers
    applies: {ios: ">=17"}
    ops: [COMPARISONS, aten.where.self, aten.roll, aten.split, aten.split_with_sizes, aten.repeat,
          aten.expand, aten.sign, aten.amax, aten.amin, aten.argmax, aten.argmin, aten.max.default, aten.max.dim,
          aten.min.default, aten.min.dim, aten.sum, aten.cumsum]
    when: self.dtype in ['uint8', 'int8', 'int16']
    cases:
      pair:
        ops: [COMPARISONS, aten.where.self]
        when: other.dtype == self.dtype
        convert: stock(self=cast(self, 'int32'), other=cast(other, 'int32'))
      single:
        ops: [aten.roll, aten.split, aten.split_with_sizes, aten.repeat, aten.expand, aten.sign, aten.amax, aten.amin,
              aten.argmax, aten.argmin, aten.max.default, aten.max.dim, aten.min.default, aten.min.dim]
        convert: stock(cast(self, 'int32'))
      total:
        ops: [aten.sum, aten.cumsum]
        when: result.dtype == 'int64'
        convert: stock(cast(self, 'int32'))
    verdict: repair
    reason: its operand is {self.dtype}, so it is cast to int32 first, which holds the same values
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.le(aten._to_copy(x, dtype='uint8'), aten._to_copy(y, dtype='uint8'))", x: [3, 200], y: [4, 100], fires: pair}
      - call: aten.mul(aten.where(m, aten._to_copy(x, dtype='int8'), aten._to_copy(y, dtype='int8')), 0.5)
        x: [3, -100]
        y: [3, 100]
        m: [true, false]
        fires: pair
      - {call: "aten.argmax(aten._to_copy(x, dtype='int16'), 0)", x: [3.0, 2000.0, -4.0], fires: single}
      - {call: "aten.sum(aten._to_copy(x, dtype='uint8'), [0])", x: [200.0, 100.0], fires: total}
      - {call: "[aten.le(x, x), aten.argmax(x), aten.sum(x)]", x: [3, 200], fires: false, near: [pair, single, total]}

  - id: narrow-cast-before-ios17
    summary: before iOS 17 a cast to 8 or 16 bits becomes a cast to int32, which does not wrap on overflow
    ops: [aten._to_copy]
    applies: {ios: "<17"}
    when: result.dtype in ['uint8', 'int8', 'int16'] and self.dtype in ['int32', 'int64'] and not self.constant
    verdict: cpu
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten._to_copy(aten._to_copy(x, dtype='uint8'), dtype='float32')", x: [3, 300]}
      - {call: "aten._to_copy(aten._to_copy(x, dtype='uint8'), dtype='float32')", x: [3, 300], target: 17, fires: false}
