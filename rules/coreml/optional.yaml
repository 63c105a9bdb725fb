# yaml-language-server: $schema=../../schema/rules.schema.json
# Ops that have no converter but can be converted exactly. These conversions are used only with `fix`.
format: 3
rules:
  - id: bool-or-xor
    summary: coremltools has no converter for | and ^
    ops: [aten.bitwise_or, aten.bitwise_xor]
    when: result.dtype == 'bool'
    cases:
      or: {ops: [aten.bitwise_or], convert: "mil.logical_or(x=self, y=other)"}
      xor: {ops: [aten.bitwise_xor], convert: "mil.logical_xor(x=self, y=other)"}
    verdict: cpu
    fixed: converted as MIL's logical op, since coremltools has no converter for it
    help: Use torch.logical_or or torch.logical_xor, or pass fix=True.
    examples:
      - {call: "aten.bitwise_or(a, b)", a: "bool[8]", b: "bool[8]", fires: or}
      - {call: "aten.bitwise_xor(a, b)", a: "bool[8]", b: "bool[8]", fires: xor}
      - {call: "[aten.bitwise_or(i, i), aten.bitwise_xor(i, i)]", i: [1, 2], fires: false, near: [or, xor]}

  - id: short-conversion
    summary: coremltools has no converter for this op, but a few MIL ops compute it
    ops: [aten.isinf, aten.trunc, aten.fmod, aten.prod]
    let:
      x: cast(args[0], result.dtype) + 0
      y: cast(args[1], result.dtype) + 0
    cases:
      isinf: {ops: [aten.isinf], convert: "abs(cast(self, 'float32')) == inf if self.dtype in FLOATS else fill(self.shape, False, 'bool')"}
      trunc: {ops: [aten.trunc], convert: "mil.sign(x=x) * mil.floor(x=abs(x)) if result.dtype in FLOATS else x"}
      fmod:
        ops: [aten.fmod]
        # With a tiny constant divisor the quotient has no exact float, and the remainder would be noise.
        when: not (other.constant and other.peak < 0.01)
        convert: fmod(x, y)
      prod:
        ops: [aten.prod]
        convert: mil.reduce_prod(x=x, axes=None if dim is None else [dim], keep_dims=keepdim) if self.rank > 0 else x
    verdict: cpu
    fixed: built from a few MIL ops, since coremltools has no converter for it
    help: fix=True keeps it in Core ML.
    examples:
      - {call: "aten.isinf(x)", x: "f32[3] = [1.0, inf, -inf]", fires: isinf}
      - {call: "aten.trunc(x)", x: [-1.5, 2.7, -0.2], fires: trunc}
      - {call: "aten.fmod(x, y)", x: [-7.5, 7.5, 3.25], y: [2.0, -2.0, 1.0], fires: fmod}
      - {call: "aten.fmod(x, 3)", x: [-7, 7, 70001], fires: fmod}
      - {call: "aten.prod(x, 1)", x: "f32[2,3]", fires: prod}
      - {call: "aten.fmod(x, 1e-5)", x: "f32[3]", fires: false, near: fmod}

  - id: max-pool-by-slices
    summary: >-
      MIL's max_pool supports neither dilation, returned indices nor integers, but a maximum over slices supports all
      three
    ops: [aten.max_pool2d, aten.max_pool2d_with_indices]
    let:
      kernel: per_axis(kernel_size, 2)
      strides: per_axis(stride or kernel_size, 2)
      pooled: max_pool_by_slices(self, kernel, strides, per_axis(padding, 2), per_axis(dilation, 2), result.shape[-2:])
    when: >-
      (max(dilation) > 1 or used(1) or self.dtype in ['int32', 'int64']) and static(self.shape[-2:]) and prod(kernel) <= 64
    verdict: cpu
    fixed: converted as a maximum over slices, since MIL's max_pool does not support this pool
    help: fix=True keeps it in Core ML, with a slice for each element of the kernel.
    replace: pooled if len(results) > 1 else pooled[0]
    examples:
      - {call: "aten.max_pool2d_with_indices(x, [3, 2], [2, 2], [1, 0], [1, 2], True)", x: "f32[1,2,6,7]"}
      - {call: "aten.max_pool2d(x, [2, 2], [2, 2])", x: "f32[1,2,6,6]", fires: false}

  - id: max-pool-1d-by-slices
    summary: a 1-D max pool with dilation, returned indices or integers is a 2-D one of height 1, which slices can compute
    ops: [aten.max_pool1d, aten.max_pool1d_with_indices]
    needs_fix: true
    let:
      pooled: >-
        [aten.squeeze(t, -2) for t in aten.max_pool2d_with_indices(aten.unsqueeze(self, -2), [1] + kernel_size,
        [1] + (stride or kernel_size), [0] + padding, [1] + dilation, ceil_mode)]
    when: >-
      (max(dilation) > 1 or used(1) or self.dtype in ['int32', 'int64']) and static(self.shape[-1]) and kernel_size[0] <= 64
    verdict: repair
    reason: it becomes a 2-D pool, for max-pool-by-slices
    replace: pooled if len(results) > 1 else pooled[0]
    examples:
      - {call: "aten.max_pool1d_with_indices(x, [3], [2], [1])", x: "f32[1,2,7]"}
      - {call: "aten.max_pool1d(x, [2], [], [0], [3])", x: "f32[2,7]"}
      - {call: "aten.max_pool1d(x, [2], [2])", x: "f32[1,2,6]", fires: false}

  - id: pairwise-distances
    summary: coremltools has no converter for cdist, which is the norm of each pairwise difference
    ops: [aten._cdist_forward]
    when: result.rank < 5 and p >= 0.1  # The root of a smaller order magnifies rounding errors.
    verdict: cpu
    fixed: converted as the norm of each pairwise difference, since coremltools has no converter for cdist
    help: fix=True keeps it in Core ML, at the cost of holding all pairwise differences in memory.
    convert: pairwise_distances(x1, x2, p)
    assumes: {finite: true}
    examples:
      - {call: "[aten._cdist_forward(x, y, p, None) for p in [0.5, 1.0, 2.0, 3.0, inf]]", x: "f32[2,3,4]", y: "f32[5,4]"}
      - {call: "aten._cdist_forward(x, y, 5.0, None)", x: [[30.0, 0.0], [0.01, 0.0]], y: [[0.0, 0.0]], precision: fp16}
      - {call: "aten.linalg_vector_norm(aten.sub(x, x))", x: "f32[3,4]", fires: false}
