# yaml-language-server: $schema=../../schema/rules.schema.json
# What the float16 repairs and the simulated Neural Engine need to know about MIL ops.
format: 3
groups:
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
  # These round an activation to a step. A value near the middle between two steps is a tie.
  MIL_ACTIVATION_QUANTIZERS: [mil.quantize]
  # Expensive ops, which are kept in float32 only as a last resort.
  MIL_COSTLY: [mil.matmul, mil.linear, MIL_CONVOLUTIONS, mil.scaled_dot_product_attention]
