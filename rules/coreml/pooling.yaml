# yaml-language-server: $schema=../../schema/rules.schema.json
# Pooling.
format: 3
groups:
  POOLS_1D: [aten.max_pool1d, aten.avg_pool1d]
  POOLS_3D: [aten.max_pool3d, aten.avg_pool3d]
let:
  # How many axes a pool moves along, and its arguments with one number for each.
  n: 1 if node.op in POOLS_1D else 3 if node.op in POOLS_3D else 2
  kernel: per_axis(kernel_size, n)
  strides: per_axis(stride or kernel_size, n)
  pads: per_axis(padding, n)
  has_run_time_windows: not static(output_size) or has_dynamic_windows
rules:
  - id: pool-arguments
    summary: the pooling converters need a batch dim, a stride, and one number for each axis
    ops: [aten.max_pool1d, aten.max_pool2d, aten.max_pool3d, aten.max_pool2d_with_indices, aten.avg_pool1d,
          aten.avg_pool2d, aten.avg_pool3d]
    let:
      batched: self if self.rank == n + 2 else mil.expand_dims(x=self, axes=[0])
      pooled: stock(batched, kernel_size=kernel, stride=strides, padding=pads)
      out: pooled[0] if is_list(pooled) else pooled
    when: >-
      self.rank == n + 1 or any(0 < len(sizes) < n for sizes in [kernel_size, stride, padding])
      or dilation is not None and not written('stride')
    verdict: repair
    reason: it is given the batch dim, the stride and the number for each axis that the converter needs
    convert: out if self.rank == n + 2 else mil.squeeze(x=out, axes=[0])
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/11696"}]
    examples:
      - {call: "[aten.max_pool2d(x, [2, 2]), aten.max_pool2d_with_indices(x, [3, 3])[0]]", x: "f32[1,2,6,6]"}
      - {call: "aten.avg_pool2d(x, [3, 3], [2, 2], [1])", x: "f32[2,8,8]"}
      - {call: "aten.max_pool2d(x, [2, 2], [2, 2])", x: "f32[1,2,6,6]", fires: false}

  - id: max-pool-features
    summary: MIL's max_pool has no dilation and returns no indices
    ops: [aten.max_pool1d, aten.max_pool2d, aten.max_pool3d, aten.max_pool2d_with_indices, aten.max_pool3d_with_indices,
          aten.adaptive_max_pool2d]
    cases:
      dilated: {when: dilation is not None and any(d > 1 for d in dilation), reason: "the dilation is {dilation}"}
      positions: {when: used(1), reason: the positions of the maxima are used}
    verdict: cpu
    evidence:
      - {grade: reproduced, source: "https://github.com/pytorch/executorch/issues/11697"}
      - {grade: reproduced, source: "https://github.com/pytorch/executorch/issues/11706"}
    examples:
      - {call: "aten.max_pool2d(x, [2, 2], [1, 1], [0, 0], [3, 3])", x: "f32[1,2,9,9..12]", fires: dilated}
      - {call: "aten.max_pool2d_with_indices(x, [2, 2], [2, 2])", x: "f32[1,2,6,6]", fires: positions}
      - {call: "aten.max_pool2d_with_indices(x, [2, 2], [2, 2])[0]", x: "f32[1,2,6,6]", fires: false, near: [dilated, positions]}

  - id: max-pool-3d-ceil-dynamic
    summary: in ceil mode with a dynamic size, the converter keeps a last window that starts beyond the input
    ops: [aten.max_pool3d, aten.avg_pool3d]
    when: ceil_mode and any(not static(size) and k < s + p for size, k, s, p in zip(self.shape[-3:], kernel, strides, pads))
    verdict: cpu
    help: Export with static sizes, or without ceil_mode.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.max_pool3d(x, [2, 2, 2], [2, 2, 2], [1, 1, 1], [1, 1, 1], True)", x: "f32[1,1,2,5..9,2]"}
      - {call: "aten.avg_pool3d(x, [2, 2, 2], [2, 2, 2], [1, 1, 1], True, False)", x: "f32[1,1,2,5..9,2]"}
      - {call: "aten.max_pool3d(x, [3, 3, 3], [2, 2, 2], [1, 1, 1], [1, 1, 1], True)", x: "f32[1,1,2,5..9,2]", fires: false}

  - id: pool-ceil-gap-dynamic
    summary: in ceil mode without padding, MIL keeps a last window that starts beyond the input
    why: That takes a stride longer than the kernel. With static sizes, the trial conversion sees the wrong shape.
    ops: [aten.max_pool1d, aten.max_pool2d, aten.max_pool2d_with_indices, aten.avg_pool1d, aten.avg_pool2d]
    when: ceil_mode and any(not static(size) and k < s and p == 0 for size, k, s, p in zip(self.shape[-n:], kernel, strides, pads))
    verdict: cpu
    help: Export with static sizes, or without ceil_mode.
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.max_pool2d(x, [1, 1], [1, 3], [0, 0], [1, 1], True)", x: "f32[1,2,2,5..9]"}
      - {call: "aten.avg_pool2d(x, [1, 1], [1, 3], [0, 0], True)", x: "f32[1,2,2,5..9]"}
      - {call: "aten.max_pool2d(x, [2, 2], [2, 2], [0, 0], [1, 1], True)", x: "f32[1,2,2,5..9]", fires: false}

  - id: avg-pool-divisor
    summary: the converter refuses divisor_override
    ops: [aten.avg_pool2d, aten.avg_pool3d]
    when: divisor_override is not None and not ceil_mode
    verdict: repair
    reason: its average is multiplied to match divisor_override, which the converter refuses
    convert: stock(divisor_override=None, count_include_pad=True) * (prod(kernel) / divisor_override)
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/11695"}]
    examples:
      - {call: "[aten.avg_pool2d(x, k, [2, 2], [1, 1], False, False, 3) for k in [[2, 3], [2]]]", x: "f32[1,2,6,6]"}
      - {call: "aten.avg_pool2d(x, [2, 2])", x: "f32[1,2,6,6]", fires: false}

  - id: avg-pool-divisor-ceil-mode
    summary: the converter refuses divisor_override, and in ceil mode the windows differ in size
    ops: [aten.avg_pool2d, aten.avg_pool3d]
    when: divisor_override is not None and ceil_mode
    verdict: cpu
    evidence: [{grade: reproduced, source: "https://github.com/pytorch/executorch/issues/11695"}]
    examples:
      - {call: "aten.avg_pool2d(x, [2, 2], [2, 2], [0, 0], True, True, 3)", x: "f32[1,2,5,5]"}
      - {call: "aten.avg_pool2d(x, [2, 2], [2, 2], [0, 0], False, True, 3)", x: "f32[1,2,5,5]", fires: false}

  - id: avg-pool-overhang
    summary: in ceil mode, a window that overhangs the edge is reported to be divided by its full area
    ops: [aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d]
    when: ceil_mode and count_include_pad and divisor_override is None and all(p == 0 for p in padding)
    verdict: repair
    reason: there is no padding, so count_include_pad=False changes only how the overhang is counted
    convert: stock(count_include_pad=False)
    evidence: [{grade: reported, source: "https://github.com/apple/coremltools/issues/2772"}]
    examples:
      - {call: "aten.avg_pool2d(x, [3, 3], [3, 3], [0, 0], True)", x: "f32[1,2,7,7]"}
      - {call: "aten.avg_pool3d(x, [2, 2, 2], [2, 2, 2], [0, 0, 0], True)", x: "f32[1,1,3,3,3]"}
      - {call: "aten.avg_pool2d(x, [3, 3], [3, 3])", x: "f32[1,2,7,7]", fires: false}

  - id: avg-pool-padded-overhang
    summary: in ceil mode, a window that overhangs the padding is reported to be divided by its full area
    ops: [aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d]
    let:
      may_overhang: >-
        not static(self.shape[-n:]) or any((count - 1) * s + k > size + 2 * p
        for count, size, k, s, p in zip(result.shape[-n:], self.shape[-n:], kernel, strides, pads))
      padded: mil.pad(x=self, pad=[p for p in pads for _ in range(2)], mode='constant')
      pooled: stock(padded, padding=[0] * n, count_include_pad=False)
      # With the padding made explicit, the pool keeps a last window that starts inside that padding. PyTorch drops that
      # window.
      may_have_extra_window: any(s > k - p for k, s, p in zip(kernel, strides, pads))
    when: ceil_mode and count_include_pad and divisor_override is None and any(p > 0 for p in padding) and may_overhang
    verdict: repair
    reason: the input is padded explicitly, so that the average counts the padding but not the overhang
    convert: cropped(pooled, mil.shape(x=stock(count_include_pad=False))) if may_have_extra_window else pooled
    evidence: [{grade: reported, source: "https://github.com/apple/coremltools/issues/2772"}]
    examples:
      - {call: "aten.avg_pool2d(x, [3, 3], [2, 2], [1, 1], True)", x: "f32[1,2,8,8]"}
      - {call: "aten.avg_pool2d(x, [3, 2], [2, 2], [1, 1], True)", x: "f32[1,2,8,5]"}
      - {call: "aten.avg_pool2d(x, [3, 3], [2, 2], [1, 1], True)", x: "f32[1,2,7,7]", fires: false}

  - id: adaptive-pool-dynamic
    summary: adaptive pooling converts only when the pooled sizes are static, or to a single element
    ops: [aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten._adaptive_avg_pool2d]
    when: has_run_time_windows
    cases:
      image: {ops: [aten.adaptive_avg_pool2d, aten._adaptive_avg_pool2d]}
      sequence: {ops: [aten.adaptive_avg_pool1d]}
    verdict: cpu
    fixed: replaced with a matrix product for each axis, since its pooled sizes are dynamic
    help: fix=True keeps it in Core ML, as a matrix product for each axis. Pooling to a single element needs no fix.
    replace: adaptive_mean_by_masks(self, output_size)
    assumes: {finite: true, clamps_from: .inf}
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.adaptive_avg_pool2d(x, [2, 2])", x: "f32[1,2,6..9,6]", fires: image}
      - {call: "aten.adaptive_avg_pool1d(x, [2])", x: "f32[2,2,6..9]", fires: sequence}
      - {call: "aten.adaptive_avg_pool2d(x, [2, 2])", x: "f32[2..4,2,6,6]", fires: false, near: image}
      - {call: "aten.adaptive_avg_pool1d(x, [2])", x: "f32[2..4,2,6]", fires: false, near: sequence}

  - id: global-pool-dynamic
    summary: the converters of adaptive pooling fail on a dynamic size, even in a dim that is not pooled
    ops: [aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten._adaptive_avg_pool2d]
    let:
      narrowed: adaptive_mean(self, -1, output_size[-1])
    when: not static(self.shape) and output_size != [1, 1] and not has_run_time_windows
    verdict: repair
    reason: pooled by one axis at a time, since the stock converter fails on a dynamic size
    convert: adaptive_mean(narrowed, -2, output_size[0]) if len(output_size) > 1 else narrowed
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.adaptive_avg_pool1d(x, [1])", x: "f32[1,2,4..9]"}
      - {call: "aten.adaptive_avg_pool1d(x, [3])", x: "f32[2..4,2,6]"}
      - {call: "aten.adaptive_avg_pool2d(x, [3, 4])", x: "f32[2..4,2,7,6]"}
      - {call: "aten.adaptive_avg_pool2d(x, [1, 2])", x: "f32[1,2,4..9,5]"}
      - {call: "aten.adaptive_avg_pool1d(x, [1])", x: "f32[1,2,4]", fires: false}

  - id: adaptive-pool-by-masks
    summary: neither Core ML nor ExecuTorch can run this adaptive pooling, so its windows become masks
    ops: [aten.adaptive_avg_pool3d, aten._adaptive_avg_pool3d, aten.adaptive_max_pool1d, aten.adaptive_max_pool2d,
          aten.adaptive_max_pool3d]
    cases:
      mean:
        ops: [aten.adaptive_avg_pool3d, aten._adaptive_avg_pool3d]
        when: not static(output_size) or output_size != [1, 1, 1] and not static(self.shape[-4:])
        replace: adaptive_mean_by_masks(self, output_size)
      max:
        ops: [aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d]
        when: not used(1) and (has_run_time_windows or len(output_size) == 3)
        replace: "[adaptive_max_by_masks(self, output_size)]"
    verdict: repair
    reason: its windows become masks, since neither Core ML nor ExecuTorch can run this pooling
    assumes: {finite: true, clamps_from: .inf}
    examples:
      - {call: "[aten.adaptive_avg_pool3d(x, [2, 3, 2]), aten.adaptive_max_pool2d(x, [2, 3])[0]]", x: "f32[2,3,3,5..9]", fires: [mean, max]}
      - {call: "[aten.adaptive_max_pool1d(x, [3])[0], aten.adaptive_max_pool3d(y, [2, 1, 2])[0]]", x: "f32[2,4..9]", y: "f32[1,3,2,3]", fires: max}
      - {call: "[aten.adaptive_avg_pool3d(x, [1, 1, 1]), aten.adaptive_max_pool2d(x, [2, 1])[0]]", x: "f32[2,3,3,5..9]", ignore: [short-rewrite], fires: false, near: [mean, max]}
