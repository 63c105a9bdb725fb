# The bundled definitions that files of formats 1 and 2 can name, besides those in rules/definitions.yaml. They keep the
# meaning that they had when format 2 was the newest. Only migration.py reads this file, and it never grows.
format: 2
groups:
  ACTIVATION_QUANTIZERS: [quantized_decomposed.quantize_per_tensor, quantized_decomposed.quantize_per_channel]
  ALONG_DIMS: [aten.slice, aten.select, aten.index_select, aten.softmax, aten._softmax, aten.log_softmax,
    aten._log_softmax, aten.cumsum, aten.cumprod, aten.glu, aten.sort, aten.topk, SPLITS, aten.sum, aten.mean,
    aten.prod, aten.amax, aten.amin, aten.max.dim, aten.min.dim, aten.max.default, aten.min.default, aten.argmax,
    aten.argmin, aten.any, aten.all, aten.var, aten.std, aten.var_mean, aten.logsumexp, aten.linalg_vector_norm]
  ANTIALIASED_RESIZES: [aten._upsample_bilinear2d_aa.vec, aten._upsample_bicubic2d_aa.vec]
  ANY_OF_TIES: [aten.kthvalue, aten.median]
  ATTENTIONS: [mil.scaled_dot_product_attention, aten.scaled_dot_product_attention]
  BAG_LOOKUPS: [aten.embedding_bag]
  BOX_OFFSETS: [aten.add, aten.mul, aten.unsqueeze, aten.slice, aten._to_copy, aten.where.self, aten.clone, aten.alias]
  CHOICES: [aten.where]
  COMPLEX_INSIDE: [aten.fft_irfft, aten.fft_irfft2, aten.fft_irfftn, aten.fft_hfft, aten.fft_hfft2, aten.fft_hfftn,
    aten.stft, FFTS, aten._fft_r2c, aten._fft_c2r, aten._fft_c2c]
  COPIES: [aten.clone, aten.alias, aten.detach, aten._to_copy, aten.copy, aten.slice, aten.slice_scatter, aten.view,
    aten.expand]
  CREATIONS: [aten.arange, aten.full, aten.zeros, aten.ones, aten.empty, aten.full_like, aten.zeros_like,
    aten.ones_like, aten.empty_like, aten.new_full, aten.new_zeros, aten.new_ones, aten.new_empty, aten.scalar_tensor]
  DIVISIONS: [aten.div, aten.divide, aten.true_divide, aten.floor_divide, mil.real_div, mil.floor_div]
  EXACT_NEAREST_RESIZES: [aten._upsample_nearest_exact1d.vec, aten._upsample_nearest_exact2d.vec,
    aten._upsample_nearest_exact3d.vec]
  EXPORTED_VIEW_COPIES: [aten.lift_fresh_copy]
  FFTS_FROM_REAL: [aten.fft_rfft, aten.fft_rfft2, aten.fft_rfftn, aten.fft_ihfft, aten.fft_ihfft2, aten.fft_ihfftn]
  FFTS_TO_REAL: [aten.fft_irfft, aten.fft_irfft2, aten.fft_irfftn, aten.fft_hfft, aten.fft_hfft2, aten.fft_hfftn]
  FORWARDING: [aten.lift_fresh_copy, aten.clone, aten.alias, aten.detach, aten._to_copy]
  INDEXED_WRITES: [aten.index_put, aten.index_put_, aten.index_copy, aten.index_copy_, aten.index_add, aten.index_add_,
    aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_, aten.slice_scatter, aten.select_scatter]
  INNER_SUMS: [CONVOLUTIONS, MIL_CONVOLUTIONS, aten.mm, aten.bmm, aten.matmul, aten.linear, aten.addmm, aten.baddbmm,
    aten.scaled_dot_product_attention, aten._cdist_forward, aten.var, aten.group_norm, aten.native_group_norm,
    aten.embedding_bag, mil.matmul, mil.linear, mil.scaled_dot_product_attention]
  LINEAR_RESIZES: [aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec]
  MASK_SHAPERS: [aten.unsqueeze, aten.view, aten.expand, aten._to_copy, aten.slice, aten.clone, aten.alias]
  MIL_ACCUMULATING: [mil.reduce_sum, mil.reduce_l1_norm, mil.reduce_l2_norm, mil.cumsum]
  MIL_ACTIVATION_QUANTIZERS: [mil.quantize]
  MIL_COSTLY: [mil.matmul, mil.linear, MIL_CONVOLUTIONS, mil.scaled_dot_product_attention]
  MIL_FROM_INTEGERS: [mil.dequantize, mil.constexpr_affine_dequantize, mil.constexpr_blockwise_shift_scale]
  MIL_GATHERS: [mil.gather, mil.gather_along_axis, mil.gather_nd]
  MIL_LOGS: [mil.log]
  MIL_MASK_CARRIERS: [mil.mul, mil.cast, mil.fill, mil.fill_like, mil.band_part]
  MIL_MASK_MAKERS: [mil.add, mil.select, mil.cast, mil.identity, mil.reshape, mil.expand_dims, mil.squeeze, mil.tile,
    mil.transpose, mil.slice_by_index, mil.slice_by_size, mil.concat, mil.fill, mil.fill_like, mil.band_part]
  MIL_POWERS: [mil.square, mil.pow, mil.reduce_sum_square, mil.sqrt]
  MIL_SCALE_NORMS: [mil.layer_norm, mil.instance_norm]
  MIL_SCALE_PRESERVING: [MIL_SUMS, mil.maximum, mil.minimum, mil.select, mil.abs, mil.relu, mil.identity, mil.concat,
    mil.stack, mil.split, mil.reshape, mil.transpose, mil.squeeze, mil.expand_dims, mil.tile, mil.reverse, mil.pad,
    mil.slice_by_index, mil.slice_by_size, mil.slice_update, mil.gather, mil.gather_along_axis, mil.gather_nd,
    mil.reduce_sum, mil.reduce_mean, mil.reduce_max, mil.reduce_min, mil.reduce_l1_norm, mil.reduce_l2_norm, mil.cumsum,
    mil.avg_pool, mil.max_pool, mil.pixel_shuffle, mil.clip]
  MIL_SCALE_PRODUCTS: [mil.mul, mil.matmul, mil.linear, MIL_CONVOLUTIONS]
  MIL_SCALE_QUOTIENTS: [mil.real_div]
  MIL_SUMS_OVER_CHANNELS: [MIL_CONVOLUTIONS]
  MIL_TABLE_LOOKUPS: [mil.gather]
  MIL_TRANSPOSABLE: [MIL_SUMS, MIL_SCALINGS, MIL_REDUCTIONS, mil.maximum, mil.minimum, mil.concat, mil.split, mil.pad,
    mil.relu, mil.log, mil.relu6, mil.abs, mil.acos, mil.asin, mil.atan, mil.atanh, mil.ceil, mil.clip, mil.cos,
    mil.cosh, mil.erf, mil.exp, mil.exp2, mil.floor, mil.identity, mil.logical_not, mil.round, mil.rsqrt, mil.sign,
    mil.sin, mil.sinh, mil.sqrt, mil.square, mil.pow, mil.tan, mil.tanh, mil.threshold, mil.clamped_relu, mil.elu,
    mil.gelu, mil.leaky_relu, mil.linear_activation, mil.scaled_tanh, mil.sigmoid, mil.sigmoid_hard, mil.softplus,
    mil.softplus_parametric, mil.softsign, mil.thresholded_relu]
  MIL_WITHIN_ONE: [mil.tanh, mil.sigmoid, mil.sigmoid_hard, mil.softmax, mil.erf, mil.sin, mil.cos]
  MIL_WITHIN_OPERAND: [mil.relu, mil.relu6, mil.leaky_relu, mil.gelu, mil.silu, mil.abs, mil.identity]
  NEAREST_RESIZES: [aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec]
  ON_EACH_PART: [aten.view.default, aten._unsafe_view, aten.permute, aten.transpose, aten.t, aten.unsqueeze,
    aten.squeeze, aten.expand, aten.slice, aten.select, aten.repeat, aten.tile, aten.clone, aten.alias, aten.detach,
    aten.lift_fresh_copy, aten.flip, aten.roll, aten.index, aten.index_select, aten.gather, aten.embedding,
    aten.index_put, aten.neg, aten.sum, aten.mean, aten.cumsum, aten.repeat_interleave, SPLITS]
  ON_POSITIONS: [MOVES, ARITHMETIC, ROUNDINGS, COMPARISONS, WAVES, aten.arange, aten.scalar_tensor, aten.full, aten.log,
    aten.pow, aten.matmul, aten.mm, aten.bmm, aten.outer, aten.einsum]
  OTHER_WEIGHT_READERS: [CONVOLUTIONS, aten.einsum]
  OVERSHOOTS: [aten.upsample_bicubic2d, aten._upsample_bicubic2d_aa]
  OVERWRITES: [aten.copy, aten.copy_]
  PART_VIEWS: [aten.slice, aten.narrow, aten.select]
  PRODUCTS: [aten.mul, aten.matmul, aten.mm, aten.bmm, aten.outer, aten.einsum]
  PRODUCTS_BY_COLUMNS: [aten.mm, aten.addmm, aten.matmul, aten.bmm, aten.baddbmm]
  PRODUCTS_BY_ROWS: [aten.linear]
  PRODUCT_REDUCTIONS: [aten.prod]
  RANGES: [aten.arange]
  RESHAPES: [aten.view.default, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.clone, aten.alias, aten.detach,
    aten.lift_fresh_copy]
  ROUNDINGS: [aten.floor, aten.ceil, aten.round, aten.trunc, aten.floor_divide, aten.remainder, aten.div.Tensor_mode]
  ROW_SELECTIONS: [TABLE_LOOKUPS, aten.index, aten.index_select]
  SATURATING: [aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar, aten.mul, aten.where.self,
    aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther, aten.masked_fill, aten.full, aten.full_like,
    aten.new_full, aten.scaled_dot_product_attention]
  SCORE_MAKERS: [aten.linear, aten.addmm, aten.matmul, aten.mm, aten.softmax, aten._softmax, aten.log_softmax,
    aten._log_softmax]
  SHAPE_READERS: [aten.sym_size, aten.sym_numel, aten._assert_tensor_metadata, aten.ones_like, aten.zeros_like,
    aten.full_like]
  TABLE_LOOKUPS: [aten.embedding]
  TRACED_MOVES: [aten.view, aten.permute, aten.transpose, aten.unsqueeze, aten.squeeze, aten.slice, aten.select,
    aten.clone, aten.alias]
  UNINITIALIZED: [aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.empty_permuted]
  UNORDERED_INDICES: [aten.argsort]
  UNORDERED_TIES: [aten.topk, aten.sort]
  UNROLLED: [aten.cumprod, aten.logcumsumexp, aten._logcumsumexp]
  VALUE_COPIES: [aten.clone, aten.to, aten._to_copy, aten.view_copy, aten.contiguous]
  VIEWS: [aten.view.default, aten._unsafe_view]
  WAVES: [aten.sin, aten.cos]
  WRONG_ON_ONE_COLUMN: [aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa]
let:
  are_weight_codes: >-
    codes.constant and codes.dtype == 'int8' and codes.rank == 2 and scales.constant and result.dtype in FLOATS and
    (widened is None or widened.dtype in FLOATS)
  asks_other_order: >-
    memory_format in ['channels_last', 'channels_last_3d'] or dim_order is not None and dim_order != sorted(dim_order)
  bit_planes: >-
    [mil.concat(values=[x // powers_of_two - x // powers_of_two // 2 * 2, cast(x < 0, 'int32')], axis=-1) for x in
    [mil.expand_dims(x=cast(t, 'int32'), axes=[-1]) for t in [self, other]]]
  bit_values: mil.const(val=[2 ** n for n in range(31)] + [-2 ** 31])
  dims_from_end: sorted([d % x.rank - x.rank for d in dims])
  factor: args[1]
  factor_is_tied: factor.constant and any(user.op != node.op for user in factor.users)
  given_factors: >-
    scale_factors or ([] if scales_h is None and scales_w is None else [[scales_h, scales_w][d] or result.shape[2 + d] /
    args[0].shape[2 + d] for d in range(2)])
  has_bit_planes: result.dtype in ['int32', 'int64'] and result.rank < 5
  has_high_rank: >-
    any(t.rank > 5 for t in tensors_used) and all(t.dtype not in COMPLEX and all(not static(n) or n > 0 for n in
    t.shape) for t in tensors_used) and not any(t.rank > 5 and t.producer is not None and t.producer.op ==
    'aten.view_as_real' for t in inputs)
  has_run_time_windows: not static(output_size) or has_dynamic_windows
  is_grouped_dilated: x.rank == 3 and groups.value == 2 and dilations.value > 1
  is_plain_norm: >-
    x.rank > 0 and is_list(dims) and len(dims) > 0 and dims_from_end == range(-len(dims), 0) and
    static(x.shape[-len(dims):]) and x.dtype in FLOATS and not x.constant and eps.constant and eps.rank == 0 and 0 <=
    eps.value < 65504
  keeps_size: >-
    [static(a == b) and a == b for a, b in zip(node.args[0].shape, result.shape)][-len(output_size):]
  kilobytes_moved: sum(t.numel * max(bits(t.dtype), 8) for t in inputs + results[:1]) / 8000
  may_sum_in_parts: worth_splitting and not factor_is_tied and result.dtype in FLOATS
  most_boxes: 2 ** 20
  powers_of_two: mil.const(val=[2 ** n for n in range(31)])
  shared_bits: mil.reduce_sum(x=bit_planes[0] * bit_planes[1] * bit_values, axes=[-1])
  summed_axis: >-
    1 if node.op == 'mil.conv' else -2 if node.op == 'mil.matmul' and args[2].value and args[0].rank > 1 else -1
  summed_axis_of_factor: 1 if node.op != 'mil.matmul' else -1 if args[3].value or args[1].rank == 1 else -2
  window_masks: >-
    [None if keeps else [aten.logical_and(window - starts < count, starts - window < size) for window in
    [aten.unsqueeze(aten.arange(count), 1) * size] for starts in [aten.arange(size) * count]][0] for size, count, keeps
    in zip(self.shape[-len(output_size):], output_size, keeps_size)]
  window_means: >-
    multiplied(without_infinities(self), [None if m is None else m / aten.sum(m, [1], True) for m in [None if mask is
    None else aten._to_copy(mask, dtype='float32') for mask in window_masks]])
  worth_splitting: node.compute_units in ['all', 'cpu_and_ne'] and all(t.known or not t.constant for t in inputs)
patterns:
  ANY_VARIANCE: (spread := var(x, dims, correction=_, keepdim=_) | var(x, dims, unbiased=_, keepdim=_))
  CENTERED: x - mean(x, dims, True)
  INVERSE_ROOT: rsqrt(MEAN_SQUARE + eps) | (MEAN_SQUARE + eps) ** -0.5
  KEY_HEADS: transpose(KEY_ROWS, 1, 2) | permute(KEY_ROWS, [0, 2, 1, 3])
  KEY_PRODUCT: (product := matmul(query, (columns := transpose(KEY_HEADS, first, second))))
  KEY_ROWS: (rows := view((projected := linear(hidden, key_weight, key_bias)), _))
  KEY_SCORES: KEY_PRODUCT * factor | KEY_PRODUCT / divisor | KEY_PRODUCT
  MASK_COUNT: (count := sum(counted, ...))
  MEAN_SQUARE: mean(SQUARES, dims, True)
  MIL_SCORES: >-
    mil.matmul(x=queries, y=keys, transpose_x=False, transpose_y=turned) | mil.matmul(x=queries, y=keys,
    transpose_x=False, transpose_y=turned) * factor | mil.matmul(x=queries, y=keys, transpose_x=False,
    transpose_y=turned) / divisor
  REPEATED_KEYS: VIEWS((key_copies := expand(unsqueeze(keys, 2 | -3), ...)), _) | repeat_interleave(keys, _, 1 | -3)
  REPEATED_VALUES: >-
    VIEWS((value_copies := expand(unsqueeze(values, 2 | -3), ...)), _) | repeat_interleave(values, _, 1 | -3)
  SCALED_PRODUCT: (mm(x, _to_copy(t(codes) | permute(codes, [1, 0]), ...)) | linear(x, WIDENED_CODES)) * scales
  SPREAD: >-
    mean(SQUARES, dims, _) | (total := sum(SQUARES, dims, _)) | (variance := var(x, dims, correction=correction,
    keepdim=_) | var(x, dims, unbiased=unbiased, keepdim=_))
  SQUARES: x ** 2 | x * x | square(x)
  SUMMED_SQUARES: (spread := sum(SQUARES, dims, _) | mean(SQUARES, dims, _))
  VARIANCE: >-
    mean(CENTERED ** 2, dims, True) | var(x, dims, unbiased=False, keepdim=True) | var(x, dims, correction=0,
    keepdim=True)
  WIDENED_CODES: (widened := _to_copy(codes, ...))
