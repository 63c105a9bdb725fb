# yaml-language-server: $schema=../../schema/rules.schema.json
# Ops that fill a tensor with one value.
format: 3
rules:
  - id: fill-dtype
    summary: the converters of fill ops ignore torch's dtype, and need the value at export
    why: >-
      They take the dtype from the Python value or from the input, or assume float. An integer fill made as a
      float is rounded in float16, and a float zeros_like of a bool mask stays bool.
    ops: [aten.full, aten.zeros, aten.ones, aten.ones_like, aten.zeros_like, aten.full_like, aten.new_zeros,
          aten.new_full, aten.fill, aten.scalar_tensor, aten.empty, aten.new_empty, aten.empty_like]
    let:
      given: "[v for v in [fill_value, value, s] if v is not None]"
      shape: size if size is not None else [] if self is None else self.shape
    when: >-
      result.dtype != 'float32' or result.rank == 0 or not static(result.shape)
      or any(not is_float(v) or not static(v) for v in given) or self is not None and self.dtype != 'float32'
    cases:
      value:
        ops: [aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor]
        convert: fill(shape, given[0], result.dtype)
      zeros:
        ops: [aten.zeros, aten.zeros_like, aten.new_zeros, aten.empty, aten.new_empty, aten.empty_like]
        convert: fill(shape, 0, result.dtype)
      ones:
        ops: [aten.ones, aten.ones_like]
        convert: fill(shape, 1, result.dtype)
    verdict: repair
    reason: filled as {result.dtype}, torch's dtype for it
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/pull/24317"}]
    examples:
      - {call: "aten.add(aten.full_like(i, 2.0), i)", i: [4097, 1], precision: fp16, fires: value}
      - {call: "aten.add(aten.full([4], x.shape[0], dtype='float32'), x)", x: "f32[3..9,4]", fires: value}
      - {call: "aten.add(aten.new_zeros(i, [2]), i)", i: [4097, 1], precision: fp16, fires: zeros}
      - {call: "aten.add(aten.ones_like(i), i)", i: [4098, 1], precision: fp16, fires: ones}
      - {call: "aten.add(aten.full_like(x, 2.0), x)", x: "f32[2]", fires: false, near: value}
      - {call: "aten.add(aten.new_zeros(x, [2]), aten.ones_like(x))", x: "f32[2]", fires: false, near: [zeros, ones]}

  - id: arange-dtype
    summary: the converter of arange ignores dtype, and computes the length of a range of floats in float32
    ops: [aten.arange]
    let:
      counted: mil.range_1d(start=0, end=result.shape[0], step=1)
    when: result.dtype in FLOATS or any(is_float(a) for a in [start, end, step])
    verdict: repair
    reason: converted with torch's dtype and length, which the stock converter does not keep
    convert: >-
      counted * cast(1 if step is None else step, result.dtype) + cast(start or 0, result.dtype)
      if static([start, end, step]) else stock()
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.add(x, aten.sin(aten.arange(4, dtype='float32')))", x: "f32[4]"}
      - {call: "aten.add(x, aten.arange(0.1, 1.1))", x: "f32[1]"}
      - {call: "aten.add(i, aten.arange(4))", i: "i64[4]", fires: false}
