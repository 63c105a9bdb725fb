# yaml-language-server: $schema=../../schema/rules.schema.json
# Ops that cut a tensor into windows, or put windows together.
format: 3
rules:
  - id: window-layout
    summary: the converter handles this op only for a batch of images
    ops: [aten.im2col, aten.pixel_shuffle, aten.pixel_unshuffle]
    when: >-
      self.rank != 4 or node.op == 'aten.pixel_unshuffle' and ios < 16
      or node.op == 'aten.im2col' and not static(self.shape[0])
    verdict: decompose
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.pixel_shuffle(x, 2)", x: "f32[4,2,2]"}
      - {call: "aten.pixel_unshuffle(x, 2)", x: "f32[1,1,4,4]", target: 15}
      - {call: "aten.pixel_unshuffle(x, 2)", x: "f32[1,1,4,4]", fires: false}

  - id: unfold-as-convolution
    summary: the converter of im2col needs a static batch, and the op's decomposition uses tensors of rank 6
    ops: [aten.im2col]
    why: A convolution with one-hot kernels would be shorter, but its zeros would turn an infinite pixel into NaN.
    when: self.dtype in FLOATS and (self.rank != 4 or not static(self.shape[:2]))
    verdict: repair
    reason: the windows are put together from slices
    replace: reshape(im2col(self, kernel_size, dilation, padding, stride), result.shape)
    examples:
      - {call: "aten.im2col(x, [3, 2], [1, 2], [1, 0], [2, 1])", x: "f32[2..4,2,5,6..9]"}
      - {call: "aten.im2col(x, [2, 2], [1, 1], [0, 0], [1, 1])", x: "f32[2,4,4]"}
      - {call: "aten.im2col(x, [2, 2], [1, 1], [0, 0], [1, 1])", x: "f32[1,2,4,4]", fires: false}

  - id: overlapping-fold
    summary: the converter of col2im needs a static batch of windows that tile the image
    ops: [aten.col2im]
    let:
      tiles_image: >-
        stride == kernel_size and dilation == [1, 1] and static(output_size)
        and all((n + 2 * p) % k == 0 for n, p, k in zip(output_size, padding, kernel_size))
    when: self.dtype in FLOATS and not (self.rank == 3 and static(self.shape) and tiles_image)
    verdict: repair
    reason: the windows are added up by a transposed convolution
    replace: reshape(col2im(without_infinities(self), output_size, kernel_size, dilation, padding, stride), result.shape)
    # An infinity counts as 30,000, which must outweigh the values that it overlaps.
    assumes: {largest_float: 1000, clamps_from: .inf}
    evidence: [{grade: reproduced, source: "https://github.com/apple/coremltools/issues/1912"}]
    examples:
      - {call: "aten.col2im(x, [5, 6], [3, 2], [1, 2], [1, 0], [2, 2])", x: "f32[2..4,12,6]"}
      - {call: "aten.col2im(x, [4, 4], [2, 2], [1, 1], [0, 0], [2, 2])", x: "f32[1,4,4]", fires: false}

  - id: unfold
    summary: coremltools has no converter for Tensor.unfold
    ops: [aten.unfold]
    when: static([size, step]) and size > 0
    verdict: repair
    reason: the windows are put together from slices
    convert: windows(self, dimension, size, step) if self.rank > 0 else reshape(self, [1])
    evidence: [{grade: reported, source: "https://github.com/apple/coremltools/issues/2599"}]
    examples:
      - {call: "aten.unfold(aten.unfold(x, 1, 6, 4), 0, 2, 1)", x: "f32[3,13..40]"}
      - {call: "aten.slice(x, 1, 0, 6)", x: "f32[3,13]", fires: false}

  - id: as-strided
    summary: coremltools has no converter for as_strided
    why: ExecuTorch applies it to a contiguous copy, so it is a gather from the flat tensor.
    ops: [aten.as_strided]
    when: static(size + stride + [storage_offset]) and max(self.numel, result.numel) <= 1048576 and self.contiguous
    verdict: cpu
    fixed: converted as a gather, since coremltools has no converter for it
    help: Write it with unfold, slices and views, or pass fix=True to convert it as a gather.
    convert: as_strided(self, size, stride, storage_offset or 0)
    examples:
      - {call: "aten.as_strided(x, [2, 3], [1, 2], 1)", x: "f32[3,3]"}
      - {call: "aten.slice(x, 0, 1)", x: "f32[3,3]", fires: false}
