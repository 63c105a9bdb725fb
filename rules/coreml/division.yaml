# yaml-language-server: $schema=../../schema/rules.schema.json
# Division that rounds.
format: 3
rules:
  - id: rounded-division
    summary: floor and trunc division go through floating point, or lose their floor when the divisor is 1
    why: >-
      The converter casts integers to float, where float16 represents them exactly only up to 2,048. For floats, the
      noop_elimination pass drops floor_div(x, 1) as if it were a plain division.
    ops: [aten.floor_divide, aten.div.Tensor_mode, aten.remainder, sym.floordiv]
    let:
      x: cast(args[0], result.dtype)
      y: cast(args[1], result.dtype)
      by_one: result.dtype in FLOATS and args[1].constant and args[1].low == 1 and args[1].high == 1
    cases:
      integers:
        ops: [aten.floor_divide, aten.div.Tensor_mode, sym.floordiv]
        when: result.dtype in INTS
        reason: the converter would return these integers as floats
        convert: mil.sign(x=x) * mil.sign(x=y) * (abs(x) // abs(y)) if rounding_mode == 'trunc' else x // y
      divide-by-one:
        ops: [aten.floor_divide, aten.div.Tensor_mode]
        when: (node.op == 'aten.floor_divide' or rounding_mode == 'floor') and by_one
        reason: a MIL pass would drop the floor of x // 1
        convert: mil.floor(x=x / y)
      remainder-of-one:
        ops: [aten.remainder]
        when: by_one
        reason: a MIL pass would turn x % 1 into zero
        convert: x - mil.floor(x=x / y) * y
    verdict: repair
    evidence:
      - {grade: reproduced, source: "https://github.com/apple/coremltools/issues/2570"}
      - {grade: reproduced, source: "https://github.com/apple/coremltools/issues/2836"}
    examples:
      - {call: "aten.floor_divide(x, y)", x: [-9, 7, 5003, 100001], y: [2, 2, 1, 3], precision: fp16, fires: integers}
      - {call: "aten.div(x, y, rounding_mode='trunc')", x: [-9, 7, 5003], y: [2, -2, 1], precision: fp16, fires: integers}
      - {call: "aten.slice(x, 0, 0, x.shape[0] // 2)", x: "f32[5..9]", fires: integers}
      - {call: "aten.cos(aten.floor_divide(x, 1.0))", x: "f32[6]", fires: divide-by-one}
      - {call: "aten.remainder(x, 1.0)", x: "f32[6]", fires: remainder-of-one}
      - {call: "aten.floor_divide(x, 2.0)", x: "f32[6]", fires: false, near: [integers, divide-by-one]}
      - {call: "aten.remainder(x, 2.0)", x: "f32[6]", fires: false, near: remainder-of-one}

  - id: floor-divide-by-wider-scalar
    summary: ExecuTorch's edge dialect rejects floor_divide when a scalar has a wider dtype than the result
    why: In that dialect a Python number becomes an int64 or a float32 tensor, so an int32 tensor // 2 triggers this.
    ops: [aten.floor_divide]
    let:
      scalars: "[a for a in args if a.rank == 0]"
    when: any((a.dtype in FLOATS) == (result.dtype in FLOATS) and bits(a.dtype) > bits(result.dtype) for a in scalars)
    verdict: decompose
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.floor_divide.default(x, 2)", x: "i32[4]"}
      - {call: "aten.floor_divide.default(x, 2.0)", x: "f16[4]"}
      - {call: "aten.floor_divide.default(x, y)", x: "i32[4]", y: "i64[]"}
      - {call: "aten.floor_divide.default(x, 2)", x: "i64[4]", fires: false}
      - {call: "aten.floor_divide.default(x, 2)", x: "f32[4]", fires: false}
