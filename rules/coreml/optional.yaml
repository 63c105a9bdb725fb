# yaml-language-server: $schema=../../schema/rules.schema.json
# Ops without a converter that have a short, exact conversion, used under `fix`.
format: 2
rules:
  - id: bool-or-xor
    summary: coremltools has no converter for | and ^
    ops: [aten.bitwise_or, aten.bitwise_xor]
    when: result.dtype == 'bool'
    cases:
      or: {ops: [aten.bitwise_or], convert: "mil.logical_or(x=self, y=other)"}
      xor: {ops: [aten.bitwise_xor], convert: "mil.logical_xor(x=self, y=other)"}
    verdict: cpu
    help: Use torch.logical_or or torch.logical_xor, or pass fix=True.
    examples:
      - {call: "aten.bitwise_or(a, b)", a: "bool[8]", b: "bool[8]", fires: or}
      - {call: "aten.bitwise_xor(a, b)", a: "bool[8]", b: "bool[8]", fires: xor}
      - {call: "aten.logical_or(a, b)", a: "bool[8]", b: "bool[8]", fires: false, near: or}
      - {call: "aten.logical_xor(a, b)", a: "bool[8]", b: "bool[8]", fires: false, near: xor}

  - id: short-conversion
    summary: coremltools has no converter for this op, but a few MIL ops compute it
    ops: [aten.isinf, aten.trunc, aten.fmod, aten.prod]
    let:
      x: cast(args[0], result.dtype) + 0
      y: cast(args[1], result.dtype) + 0
      whole: mil.floor(x=abs(x) / abs(y)) if result.dtype in FLOATS else abs(x) // abs(y)
    cases:
      isinf: {ops: [aten.isinf], convert: "abs(cast(self, 'float32')) == inf if self.dtype in FLOATS else fill(self.shape, False, 'bool')"}
      trunc: {ops: [aten.trunc], convert: "mil.sign(x=x) * mil.floor(x=abs(x)) if result.dtype in FLOATS else x"}
      fmod: {ops: [aten.fmod], convert: "x - mil.sign(x=x) * whole * abs(y)"}
      prod:
        ops: [aten.prod]
        when: self.rank > 0
        convert: mil.reduce_prod(x=x, axes=None if dim is None else [dim], keep_dims=keepdim)
    verdict: cpu
    help: fix=True keeps it in Core ML.
    examples:
      - {call: "aten.isinf(x)", x: "f32[3] = [1.0, inf, -inf]", fires: isinf}
      - {call: "aten.trunc(x)", x: [-1.5, 2.7, -0.2], fires: trunc}
      - {call: "aten.fmod(x, y)", x: [-7.5, 7.5, 3.25], y: [2.0, -2.0, 1.0], fires: fmod}
      - {call: "aten.fmod(x, 3)", x: [-7, 7, 70001], fires: fmod}
      - {call: "aten.prod(x, 1)", x: "f32[2,3]", fires: prod}
      - {call: "aten.isnan(x)", x: "f32[3]", fires: false, near: isinf}
      - {call: "aten.floor(x)", x: "f32[3]", fires: false, near: trunc}
      - {call: "aten.remainder(x, 2.0)", x: "f32[3]", fires: false, near: fmod}
      - {call: "aten.sum(x, [1])", x: "f32[2,3]", fires: false, near: prod}
