# yaml-language-server: $schema=../../schema/rules.schema.json
# Ops that neither Core ML nor ExecuTorch can run, but that can be rewritten as a few ordinary ops.
format: 3
rules:
  - id: short-rewrite
    summary: this op has no converter, and ExecuTorch cannot run it either, so it is rewritten with other ops
    ops: [aten.var_mean, aten.std_mean, aten.aminmax, aten.hypot, aten.adaptive_avg_pool3d, aten._adaptive_avg_pool3d,
          aten.adaptive_max_pool1d, aten.adaptive_max_pool2d]
    let:
      lost: correction if unbiased is None else int(unbiased)
      reduced_dims: "[] if dim is None else [dim]"
      bounds: "[1e-4, 60000.0] if precision == 'fp16' or result.dtype == 'float16' else [1e-30, 1e38]"
      sides: "[t if t.dtype == result.dtype else aten._to_copy(t, dtype=result.dtype) for t in [self, other]]"
      # Dividing both operands by the larger magnitude keeps their squares within float16's range.
      peak: aten.clamp(aten.maximum(abs(sides[0]), abs(sides[1])), bounds[0], bounds[1])
      planes: aten.adaptive_avg_pool2d(reshape(self, [-1] + self.shape[-3:]), output_size[1:])
      columns: reshape(planes, [-1, 1, self.shape[-3], output_size[1] * output_size[2]])
      # For each pooled axis, where its windows start and stop.
      ends: >-
        [[[None, None]] if count == 1 else [[i * size // count, -(-(i + 1) * size // count)] for i in range(count)]
        for size, count in zip(self.shape[-len(output_size):], output_size)]
      width_pooled: aten.cat([aten.amax(aten.slice(self, -1, a, b), [-1], True) for a, b in ends[-1]], -1)
    cases:
      with-mean:
        ops: [aten.var_mean, aten.std_mean]
        replace: >-
          [aten.std(self, dim, correction=lost, keepdim=keepdim == True) if node.op == 'aten.std_mean'
          else aten.var(self, dim, correction=lost, keepdim=keepdim == True), aten.mean(self, dim, keepdim == True)]
        # The original keeps a running mean, while `mean` divides a sum, which must fit in float32.
        assumes: {largest_float: 1.0e+30}
      extremes:
        ops: [aten.aminmax]
        replace: "[aten.amin(self, reduced_dims, keepdim), aten.amax(self, reduced_dims, keepdim)]"
      hypot: {ops: [aten.hypot], replace: "aten.sqrt(aten.square(sides[0] / peak) + aten.square(sides[1] / peak)) * peak"}
      volume-pool:
        ops: [aten.adaptive_avg_pool3d, aten._adaptive_avg_pool3d]
        # Without this rewrite, a global pool of a permuted tensor decomposes into a mean and an as_strided.
        when: output_size == [1, 1, 1] or static(self.shape[-4:] + output_size)
        replace: >-
          aten.mean(self, [-3, -2, -1], True) if output_size == [1, 1, 1]
          else reshape(aten.adaptive_avg_pool2d(columns, [output_size[0], columns.shape[-1]]), result.shape)
      max-pool:
        ops: [aten.adaptive_max_pool1d, aten.adaptive_max_pool2d]
        when: static(output_size) and not used(1) and not has_dynamic_windows
        replace: >-
          [width_pooled if len(ends) == 1
          else aten.cat([aten.amax(aten.slice(width_pooled, -2, a, b), [-2], True) for a, b in ends[0]], -2)]
    verdict: repair
    reason: rewritten with other ops, since it has no converter and ExecuTorch cannot run it
    examples:
      - call: >-
          [aten.var_mean(x, [1], correction=0), aten.aminmax(x, dim=2), aten.hypot(x, aten.mul(x, 0.5)),
          aten.adaptive_avg_pool3d(x, [2, 1, 3]), aten.adaptive_max_pool2d(x, [1, 3])[0]]
        x: f32[2,3,2,4]
        fires: [with-mean, extremes, hypot, volume-pool, max-pool]
      - {call: "aten._adaptive_avg_pool3d(x, [2, 1, 3])", x: "f32[1,2,4,2,3]", fires: volume-pool}
      - {call: "aten.adaptive_max_pool1d(x, [3])[0]", x: "f32[2,7]", fires: max-pool}
      - {call: "[aten.var_mean(x, [1], False, True), aten.std_mean(x, True)]", x: "f32[2,3]", fires: with-mean}
      - {call: "aten.adaptive_avg_pool3d(aten.permute(x, [0, 4, 1, 2, 3]), [1, 1, 1])", x: "f32[2,2,3,4,5]", fires: volume-pool}
      - call: >-
          [aten.adaptive_avg_pool3d(x, [1, 2, 1]), aten.adaptive_max_pool1d(y, [2])[1]]
        x: f32[2..4,2,2,2]
        y: f32[1,4]
        fires: false
        near: [volume-pool, max-pool]
