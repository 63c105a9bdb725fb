# yaml-language-server: $schema=../../schema/rules.schema.json
# Random ops.
format: 3
rules:
  - id: rand
    summary: the converter of rand fails on an exported call
    ops: [aten.rand]
    verdict: cpu
    fixed: converted as MIL's random_uniform, since the stock converter fails on it
    help: fix=True converts it to MIL's random_uniform, which has its own generator and ignores torch's seed.
    convert: reshape(mil.random_uniform(shape=size or [1], low=0.0, high=1.0), size)
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/11720"}]
    examples:
      - {call: "aten.add(x, aten.floor(aten.mul(aten.rand([2, 3]), 0.5)))", x: "f32[2,3]"}
      - {call: "aten.add(x, aten.ones([2, 3]))", x: "f32[2,3]", fires: false}

  - id: training-dropout
    summary: the converter treats dropout as off, even in training
    ops: [aten.native_dropout]
    when: (train is None or train) and p > 0 or used(1)
    verdict: cpu
    help: Call model.eval() before exporting.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.native_dropout(x, 1.0, True)[0]", x: "f32[8]"}
      - {call: "aten.dropout(aten.cos(x), 0.5, False)", x: "f32[8]", fires: false}

  - id: random-operands
    summary: the converters of random ops ignore dtype, and need a static shape of rank 1 or more
    ops: [aten.randint, aten.randn]
    when: result.rank == 0 or not static(size) or node.op == 'aten.randint' and result.dtype in FLOATS
    verdict: repair
    reason: drawn with MIL's own random op, since the stock converter mishandles this dtype or shape
    convert: >-
      reshape(mil.random_normal(shape=size or [1]) if high is None
      else mil.floor(x=mil.random_uniform(shape=size or [1], low=float(low or 0), high=float(high))), size)
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.add(x, aten.randn([]))", x: "f32[2]"}
      - {call: "aten.add(x, aten.randint(3, 4, []))", x: "f32[2]"}
      - {call: "aten.add(x, aten.randn([2]))", x: "f32[2]", fires: false}

  - id: random-in-training
    summary: the converter leaves out the random part of this op, or rejects it
    ops: [aten.scaled_dot_product_attention, aten.rrelu]
    when: training if dropout_p is None else dropout_p > 0
    verdict: decompose
    help: Call model.eval() before exporting, and pass dropout_p=0.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.scaled_dot_product_attention(q, q, q, None, 1.0)", q: "f32[1,2,4]"}
      - {call: "aten.scaled_dot_product_attention(q, q, q, None, 0.0)", q: "f32[1,2,4]", fires: false}
