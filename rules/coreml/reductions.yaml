# yaml-language-server: $schema=../../schema/rules.schema.json
# Reductions, sorting and norms of vectors.
format: 3
rules:
  - id: arg-extreme-without-dim
    summary: argmin and argmax over a whole tensor convert as if over the last axis, and are reported to crash
    ops: [aten.argmax, aten.argmin]
    when: dim is None
    verdict: cpu
    fixed: its input is flattened first, since the stock converter reduces only the last axis
    help: Write x.flatten().argmax(0), or pass fix=True.
    convert: reshape(stock(reshape(self, [-1]), dim=0, keepdim=False), result.shape)
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/11715"}]
    examples:
      - {call: "aten.argmax(x)", x: "f32[4,6]"}
      - {call: "aten.argmax(x, 1)", x: "f32[4,6]", fires: false}

  - id: sum-dtype
    summary: the converter sums bools as floats, and ignores the dtype argument
    ops: [aten.sum, aten.cumprod]
    when: self.dtype == 'bool' or (self.dtype in FLOATS) != (result.dtype in FLOATS) or result.dtype == 'bool'
    verdict: repair
    reason: its operand is cast to the result's dtype first, which the stock converter omits
    convert: stock(cast(self, result.dtype) + 0)
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.sum(x)", x: "bool[4097] = True", precision: fp16}
      - {call: "aten.sum(x, dtype='int64')", x: [0.75, 1.75, 2.75]}
      - {call: "aten.sum(x)", x: "i32[4]", fires: false}

  - id: variance-defaults
    summary: the converter reads an omitted correction as 0, where torch uses 1, and fails on an empty dim
    ops: [aten.var, aten.std]
    when: unbiased is None and correction is None or dim == []
    verdict: repair
    reason: its correction and dims are written out, since the converter's defaults differ from torch's
    convert: stock(dim=dim or range(self.rank), correction=1 if correction is None else correction)
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.var.correction(x, [1])", x: "f32[3,4]"}
      - {call: "aten.var.correction(x, [1], correction=2)", x: "f32[3,4]", fires: false}

  - id: logsumexp-float16
    summary: float16 logsumexp is reported to overflow on the Neural Engine
    ops: [aten.logsumexp]
    applies: {precision: fp16}
    verdict: repair
    reason: its maximum is subtracted first, since it is reported to overflow on the Neural Engine
    convert: logsumexp(self, dim, keepdim)
    evidence: [{grade: reported, source: "https://github.com/apple/coremltools/commit/a6f22314f4bf3b9693cdf619201b9a4cdc3ed73d"}]
    examples:
      - {call: "aten.logsumexp(x, [1])", x: [[14.0, 13.0], [-20.0, -21.0]]}
      - {call: "aten.logsumexp(x, [0, -1])", x: "f32[2,35000] = 0.01"}
      - {call: "aten.logsumexp(x, [1])", x: "f32[2,4]", precision: fp32, fires: false}

  - id: norm-order
    summary: the converters of linalg norms support only a few orders and dims
    ops: [aten.linalg_vector_norm, aten.linalg_norm]
    when: >-
      dim == [] or (ord == 0 if node.op == 'aten.linalg_vector_norm'
      else ord not in [None, 'fro'] and not (ord == 2 and len(dim or self.shape) == 1))
    verdict: decompose
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.sin(aten.linalg_vector_norm(x, 0))", x: [0.0, 2.0, 3.0]}
      - {call: "aten.linalg_vector_norm(x)", x: "f32[4]", fires: false}

  - id: topk-unsorted-before-ios16
    summary: topk can leave its results unsorted only from iOS 16
    ops: [aten.topk]
    applies: {ios: "<16"}
    when: not sorted
    verdict: repair
    reason: sorted anyway, which is one of the orders that sorted=False allows
    convert: stock(sorted=True)
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/11698"}]
    examples:
      - {call: "aten.sum(aten.topk(x, 3, -1, True, False)[0])", x: "f32[9]"}
      - {call: "aten.topk(x, 3)[0]", x: "f32[9]", fires: false}

  - id: cumsum-negative-dim
    summary: MIL's cumsum takes no axis below -1
    ops: [aten.cumsum]
    when: dim < -1
    verdict: repair
    reason: its dim is counted from the front, since MIL's cumsum takes no axis below -1
    convert: stock(dim=dim + self.rank)
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.cumsum(x, -2)", x: "f32[2,3,4]"}
      - {call: "aten.cumsum(x, -1)", x: "f32[2,3,4]", fires: false}

  - id: logcumsumexp-overflow
    summary: logcumsumexp is converted as log(cumsum(exp(x))), which overflows above 11 in float16 and 88 in float32
    ops: [aten.logcumsumexp, aten._logcumsumexp]
    why: Subtracting the largest value would not do, since the terms before it would then underflow.
    when: result.dtype in FLOATS
    verdict: repair
    reason: it is computed by steps that each add two sums as logarithms
    replace: aten.clone(self) if self.rank == 0 else running_logsumexp(self, dim, largest(node.args[0].shape[dim]))
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.logcumsumexp(x, 0)", x: "f32[6] = [-inf, -inf, -200.0, 1.0, 100.0, 99.0]"}
      - {call: "aten.logcumsumexp(x, -2)", x: "f32[2,3..9,4]", precision: fp16}
      - {call: "aten.cumsum(x, 0)", x: [1.0, 100.0], fires: false}
