# yaml-language-server: $schema=../../schema/rules.schema.json
# Ops that neither Core ML nor ExecuTorch can run, but that can be rewritten as a few ordinary ops.
format: 3
rules:
  - id: short-rewrite
    summary: this op has no converter, and ExecuTorch cannot run it either, so it is rewritten with other ops
    ops: [aten.var_mean, aten.std_mean, aten.aminmax, aten.hypot, aten.adaptive_avg_pool3d, aten._adaptive_avg_pool3d,
          aten.adaptive_max_pool1d, aten.adaptive_max_pool2d]
    cases:
      with-mean:
        ops: [aten.var_mean, aten.std_mean]
        let:
          lost: correction if unbiased is None else int(unbiased)
          keeps: keepdim == True
          spread: >-
            aten.std(self, dim, correction=lost, keepdim=keeps) if node.op == 'aten.std_mean'
            else aten.var(self, dim, correction=lost, keepdim=keeps)
        replace: "[spread, aten.mean(self, dim, keeps)]"
        # The original keeps a running mean, while `mean` divides a sum, which must fit in float32.
        assumes: {largest_float: 1.0e+30}
      extremes:
        ops: [aten.aminmax]
        let:
          reduced: "[] if dim is None else [dim]"
        replace: "[aten.amin(self, reduced, keepdim), aten.amax(self, reduced, keepdim)]"
      hypot:
        ops: [aten.hypot]
        replace: hypot(self, other, in_float16=precision == 'fp16' or result.dtype == 'float16')
      volume-pool:
        ops: [aten.adaptive_avg_pool3d, aten._adaptive_avg_pool3d]
        # Without this rewrite, a global pool of a permuted tensor decomposes into a mean and an as_strided.
        when: output_size == [1, 1, 1] or static(self.shape[-4:] + output_size)
        replace: >-
          aten.mean(self, [-3, -2, -1], True) if output_size == [1, 1, 1] else adaptive_mean_of_volume(self, output_size)
      max-pool:
        ops: [aten.adaptive_max_pool1d, aten.adaptive_max_pool2d]
        when: static(output_size) and not used(1) and not has_dynamic_windows
        replace: "[adaptive_max_by_slices(self, output_size)]"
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
