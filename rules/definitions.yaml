# yaml-language-server: $schema=../schema/rules.schema.json
# Shared definitions, which every rule file can use, including a user's.
format: 2
groups:
  FORWARD_CONVOLUTIONS: [aten.conv1d, aten.conv2d, aten.conv3d]
  TRANSPOSED_CONVOLUTIONS: [aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d]
  CONVOLUTIONS: [aten.convolution, FORWARD_CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS]
  MAX_POOLS: [aten.max_pool1d, aten.max_pool2d, aten.max_pool3d, aten.max_pool2d_with_indices]
  AVERAGE_POOLS: [aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d]
  FORWARD_FFTS: [aten.fft_fft, aten.fft_rfft, aten.fft_fftn, aten.fft_rfftn]
  INVERSE_FFTS: [aten.fft_ifft, aten.fft_irfft, aten.fft_ifftn, aten.fft_irfftn]
  FFTS: [FORWARD_FFTS, INVERSE_FFTS]
  # These ops return an operand of rank 0 unchanged.
  REARRANGEMENTS: [aten.roll, aten.flip, aten.squeeze, aten.permute, aten.transpose, aten.t, aten.expand, aten.repeat,
                   aten.tile]
  MOVES: [aten.view.default, aten._unsafe_view, aten.permute, aten.transpose, aten.t, aten.unsqueeze, aten.squeeze, aten.expand,
          aten.slice, aten.select, aten.cat, aten.stack, aten.repeat, aten.clone, aten.alias, aten.detach,
          aten.lift_fresh_copy, aten._to_copy, aten.copy]
  CLAMPS: [aten.clamp, aten.clip, aten.clamp_min]
  COMPARISONS: [aten.lt, aten.le, aten.gt, aten.ge, aten.eq, aten.ne]
  MIL_CONVOLUTIONS: [mil.conv, mil.conv_transpose]
  MIL_SUMS: [mil.add, mil.sub]
  MIL_SCALINGS: [mil.mul, mil.real_div]
  MIL_REDUCTIONS: [mil.reduce_l1_norm, mil.reduce_l2_norm, mil.reduce_max, mil.reduce_log_sum, mil.reduce_log_sum_exp,
                   mil.reduce_mean, mil.reduce_min, mil.reduce_prod, mil.reduce_sum, mil.reduce_sum_square]
  # How a scale factor propagates through ops, for rescaling a model that overflows float16. In the first group, all
  # float operands and the result share one scale. In products and quotients, the scales of the first two operands
  # multiply or divide. A norm cancels the scale.
  MIL_SCALE_PRESERVING: [MIL_SUMS, mil.maximum, mil.minimum, mil.select, mil.abs, mil.relu, mil.identity, mil.concat,
    mil.stack, mil.split, mil.reshape, mil.transpose, mil.squeeze, mil.expand_dims, mil.tile, mil.reverse, mil.pad,
    mil.slice_by_index, mil.slice_by_size, mil.slice_update, mil.gather, mil.gather_along_axis, mil.gather_nd,
    mil.reduce_sum, mil.reduce_mean, mil.reduce_max, mil.reduce_min, mil.reduce_l1_norm, mil.reduce_l2_norm, mil.cumsum,
    mil.avg_pool, mil.max_pool, mil.pixel_shuffle, mil.clip]
  MIL_SCALE_PRODUCTS: [mil.mul, mil.matmul, mil.linear, MIL_CONVOLUTIONS]
  MIL_SCALE_QUOTIENTS: [mil.real_div]
  MIL_SCALE_NORMS: [mil.layer_norm, mil.instance_norm]
  # How large the weights let a value become. A result of the first group is at most 1, and one of the second at most
  # its operand. The third preserves a scale, but its result may be larger than any operand.
  MIL_WITHIN_ONE: [mil.tanh, mil.sigmoid, mil.sigmoid_hard, mil.softmax, mil.erf, mil.sin, mil.cos]
  MIL_WITHIN_OPERAND: [mil.relu, mil.relu6, mil.leaky_relu, mil.gelu, mil.silu, mil.abs, mil.identity]
  MIL_ACCUMULATING: [mil.reduce_sum, mil.reduce_l1_norm, mil.reduce_l2_norm, mil.cumsum]
  # The power of a signal has twice its range of exponents, and a log makes its smallest values matter.
  MIL_POWERS: [mil.square, mil.pow, mil.reduce_sum_square, mil.sqrt]
  MIL_LOGS: [mil.log]
  # A mask's huge negative value propagates through these ops, and through those that preserve a scale. It is not
  # counted as a peak.
  MIL_MASK_CARRIERS: [mil.mul, mil.cast, mil.fill, mil.fill_like, mil.band_part]
  # The Neural Engine sums a product as integers if both its operands come from these.
  MIL_FROM_INTEGERS: [mil.dequantize, mil.constexpr_affine_dequantize, mil.constexpr_blockwise_shift_scale]
  # Of their operands, only the third is proportional to the result.
  MIL_ATTENTIONS: [mil.scaled_dot_product_attention]
  # The backend's weight quantizer leaves a table alone if only these read it.
  MIL_TABLE_LOOKUPS: [mil.gather]
  # These round an activation to a step. A value near the middle between two steps is a tie.
  MIL_ACTIVATION_QUANTIZERS: [mil.quantize]
  # Expensive ops, which are kept in float32 only as a last resort.
  MIL_COSTLY: [mil.matmul, mil.linear, MIL_CONVOLUTIONS, mil.scaled_dot_product_attention]

let:
  # All the inputs and results of an op.
  tensors_used: inputs + results
  # The index tensors of aten.index and aten.index_put, without the None entries for full slices.
  given_indices: "[i for i in indices if i is not None]"

# Ops that patterns skip over. A guard must see the program exactly as its pass does, so no MIL op is skipped unless a
# rule asks for it.
look_through:
  - ops: [aten.clone, aten.alias, aten.detach, aten.lift_fresh_copy]
  - ops: [aten._to_copy]
    when: self.dtype == result.dtype or self.dtype in FLOATS and result.dtype in FLOATS
  - ops: [aten.view.default, aten._unsafe_view, aten.expand, aten.slice]
    when: self.shape == result.shape
  - ops: [aten.mul, aten.div.Tensor, aten.div.Scalar]
    when: self.shape == result.shape and self.dtype == result.dtype and other.constant and other.value == 1
  - ops: [aten.add, aten.sub]
    when: self.shape == result.shape and self.dtype == result.dtype and other.constant and other.value == 0
