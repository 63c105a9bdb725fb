# yaml-language-server: $schema=../schema/rules.schema.json
# Groups of ops that reveal what a model's input or output means. They keep generated inputs valid, and let `verify`
# recognize logits. The program is read as it was exported, so in-place ops are listed too.
format: 2
groups:
  # An integer input that reaches one of these holds ids, which must stay within the table.
  TABLE_LOOKUPS: [aten.embedding]
  # A parameter is a weight that can be compressed if one of these reads it. The first multiply by its rows, the second
  # by its columns, and the third pick some of its rows. Convolutions count too.
  PRODUCTS_BY_ROWS: [aten.linear]
  PRODUCTS_BY_COLUMNS: [aten.mm, aten.addmm, aten.matmul, aten.bmm, aten.baddbmm]
  ROW_SELECTIONS: [TABLE_LOOKUPS, aten.index, aten.index_select]
  OTHER_WEIGHT_READERS: [CONVOLUTIONS, aten.einsum]
  # These expand a weight that the file stores compressed. Their first operand holds the codes.
  PALETTE_LOOKUPS: [quant.dequantize_codebook]
  DECOMPRESSIONS: [PALETTE_LOOKUPS, torchao.dequantize_affine, quantized_decomposed.dequantize_per_tensor,
    quantized_decomposed.dequantize_per_channel]
  # These round an activation to a step, so `verify` takes a value near the middle between two steps for a tie.
  ACTIVATION_QUANTIZERS: [quantized_decomposed.quantize_per_tensor, quantized_decomposed.quantize_per_channel]
  # An integer input is a position in a cache if it determines where one of these writes.
  INDEXED_WRITES: [aten.index_put, aten.index_put_, aten.index_copy, aten.index_copy_, aten.index_add, aten.index_add_,
    aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_, aten.slice_scatter, aten.select_scatter]
  # An input is also a position if it selects a part that is then overwritten, or if it is compared with a range.
  PART_VIEWS: [aten.slice, aten.narrow, aten.select]
  OVERWRITES: [aten.copy, aten.copy_]
  RANGES: [aten.arange]
  # Like views, these ops pass their operand's values through.
  VALUE_COPIES: [aten.clone, aten.to, aten._to_copy, aten.view_copy, aten.contiguous]
  # Ids are still ids after one of these.
  ID_PADS: [aten.pad, aten.constant_pad_nd]
  # These read only their operand's shape.
  SHAPE_READERS: [aten.sym_size, aten.sym_numel, aten._assert_tensor_metadata, aten.ones_like, aten.zeros_like,
    aten.full_like]
  # An output of one of these may be logits.
  SCORE_MAKERS: [aten.linear, aten.addmm, aten.matmul, aten.mm, aten.softmax, aten._softmax, aten.log_softmax,
    aten._log_softmax]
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
  # The indices that these return among equal elements are not specified, so a check compares only their values.
  UNORDERED_TIES: [aten.topk, aten.sort, aten.argsort]
  # These return the index of any one of equal elements, so a check that compares the index draws no ties.
  ANY_OF_TIES: [aten.kthvalue, aten.median]
  # A check gives these only offsets that rise, since torch may crash on others.
  BAG_LOOKUPS: [aten.embedding_bag]
  # The values that these return are not specified, so a check does not compare them.
  UNINITIALIZED: [aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.empty_permuted]
  # These sum inside one op, so their work limits the sizes that a program is tried at.
  INNER_SUMS: [CONVOLUTIONS, MIL_CONVOLUTIONS, aten.mm, aten.bmm, aten.matmul, aten.linear, aten.addmm, aten.baddbmm,
    aten.scaled_dot_product_attention, aten._cdist_forward, aten.var, aten.group_norm, aten.native_group_norm,
    aten.embedding_bag, mil.matmul, mil.linear, mil.scaled_dot_product_attention]
  # These hold a score for each pair of a query and a key, which limits the sizes that a program is tried at.
  ATTENTIONS: [mil.scaled_dot_product_attention, aten.scaled_dot_product_attention]
  # coremltools builds ops for each step along the axis, so `engine test` gives these no long one.
  UNROLLED: [aten.cumprod]
  # Many factors may overflow in one order and underflow in another, so `engine test` gives these few.
  PRODUCT_REDUCTIONS: [aten.prod]
  # For a result of one column, torch repeats the first row. `engine test` does not compare a repair with that.
  WRONG_ON_ONE_COLUMN: [aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa]
  # `engine test` puts none of these by zero around a rule's ops, since that feeds them only infinities.
  DIVISIONS: [aten.div, aten.divide, aten.true_divide, aten.floor_divide, mil.real_div, mil.floor_div]
  # `engine test` generates no copy of a view, which only the edge graph has. Export itself makes these, of a tensor
  # that is created from data.
  EXPORTED_VIEW_COPIES: [aten.lift_fresh_copy]
  # Models call these with a plain number for `self`, which `engine test` gives no other op.
  CHOICES: [aten.where]
  # No bundled rule uses these. Users' rule files may.
  MIL_SUMS_OVER_CHANNELS: [MIL_CONVOLUTIONS]
  MIL_SUMS_OVER_ROWS: [mil.linear, mil.matmul, mil.einsum]
  COMPLEX_INSIDE: [aten.fft_irfft, aten.fft_irfft2, aten.fft_irfftn, aten.fft_hfft, aten.fft_hfft2, aten.fft_hfftn,
    aten.stft, FFTS, aten._fft_r2c, aten._fft_c2r, aten._fft_c2c]
  OVERSHOOTS: [aten.upsample_bicubic2d, aten._upsample_bicubic2d_aa]
