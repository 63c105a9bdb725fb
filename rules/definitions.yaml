# yaml-language-server: $schema=../schema/rules.schema.json
# The only definitions that every rule file can use, including a user's. Those of any other file belong to that file.
format: 3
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
  LOGARITHMS: [aten.log, aten.log2, aten.log10]
  ARITHMETIC: [aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.neg, aten.abs, aten.reciprocal, aten.minimum,
               aten.maximum, aten.clamp, aten.where.self, aten.sum]
  SPLITS: [aten.split, aten.split_with_sizes, aten.unbind]
  JOINS: [aten.cat, aten.stack, aten.slice_scatter, aten.select_scatter]
  # These expand a weight that the file stores compressed. Their first operand holds the codes.
  PALETTE_LOOKUPS: [quant.dequantize_codebook]
  DECOMPRESSIONS: [PALETTE_LOOKUPS, torchao.dequantize_affine, quantized_decomposed.dequantize_per_tensor,
    quantized_decomposed.dequantize_per_channel]
  # A mask's huge value passes through these.
  MASK_CARRIERS: [MOVES, CLAMPS, MASK_SUMS, MASK_SCALINGS, MASK_FILLS, MASK_CREATIONS, MASK_SELECTIONS, aten.add, aten.sub,
    aten.rsub, aten.mul, aten.abs, aten.maximum, aten.minimum, aten.triu, aten.tril, aten.flip, aten.roll, aten.unfold,
    aten.split, aten.split_with_sizes, aten.slice_scatter, aten.select_scatter, aten.index, aten.index_select, aten.gather,
    aten.index_put, aten.scatter, aten.constant_pad_nd, aten.pad]
  MASK_CREATIONS: [aten.full, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill]
  MASK_SELECTIONS: [aten.amax, aten.amin, aten.max, aten.min, aten.topk, aten.sort, aten.log_softmax, aten._log_softmax,
    aten.logsumexp]
  # A number beyond float16's range is taken for a mask if it is written in one of these, or reaches one.
  MASK_USERS: [SOFTMAXES, aten.scaled_dot_product_attention, MASK_FILLS, MASK_CREATIONS, MASK_SELECTIONS, aten.argmax,
    aten.argmin]
  SOFTMAXES: [aten.softmax, aten._softmax, aten._safe_softmax]
  # A mask can be taken out of the scores of a softmax through these.
  MASK_SUMS: [aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar]
  MASK_FILLS: [aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther, aten.masked_fill]
  MASK_SCALINGS: [aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar, aten.neg]
  MASK_RESHAPES: [aten.view.default, aten._unsafe_view, aten.clone, aten.alias, aten._to_copy]
  MIL_SUMS_OVER_ROWS: [mil.linear, mil.matmul, mil.einsum]
  MIL_CONVOLUTIONS: [mil.conv, mil.conv_transpose]
  MIL_SUMS: [mil.add, mil.sub]
  MIL_SCALINGS: [mil.mul, mil.real_div]
  MIL_REDUCTIONS: [mil.reduce_l1_norm, mil.reduce_l2_norm, mil.reduce_max, mil.reduce_log_sum, mil.reduce_log_sum_exp,
                   mil.reduce_mean, mil.reduce_min, mil.reduce_prod, mil.reduce_sum, mil.reduce_sum_square]

let:
  # All the inputs and results of an op.
  tensors_used: inputs + results
  # The index tensors of aten.index and aten.index_put, without the None entries for full slices.
  given_indices: "[i for i in indices if i is not None]"
  # Whether every complex result is only ever taken apart.
  is_read_in_parts: >-
    all(r.dtype not in COMPLEX or not r.is_output and not r.is_new_state
    and all(u.op in ['aten.view_as_real', 'aten._assert_tensor_metadata'] for u in r.users) for r in results)
  # Whether an adaptive pool's windows depend on a size that is known only at run time.
  has_dynamic_windows: >-
    any(not static(size) and count != 1 for size, count in zip(self.shape[-len(output_size):], output_size))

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
