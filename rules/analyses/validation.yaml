# yaml-language-server: $schema=../../schema/rules.schema.json
# Ops that need care when a repair is compared with its original, in a lowering or in `engine test`.
format: 3
groups:
  # The indices that these return among equal elements are not specified, so only their values are compared.
  UNORDERED_TIES: [aten.topk, aten.sort, aten.argsort]
  # These return the index of any one of equal elements, so no ties are drawn where the index is compared.
  ANY_OF_TIES: [aten.kthvalue, aten.median]
  # The values that these return are not specified, so they are not compared.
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

  # torch's kernels for the ops below trust their arguments, and may crash or give noise on others. No such call is
  # generated. Each group has its test in engine/graph/evaluation/preconditions.py.

  # `eps` is not negative.
  EPSILON_USERS: [CHANNEL_NORMS, aten._native_batch_norm_legit, aten.group_norm, aten.layer_norm, aten.native_layer_norm,
    aten.rms_norm, aten._fused_rms_norm, aten.quantized_batch_norm, aten._transformer_encoder_layer_fwd,
    aten.cosine_similarity, aten.pairwise_distance, aten.logit, aten.special_logit, aten.poisson_nll_loss,
    aten.triplet_margin_loss, quantized_decomposed.choose_qparams, quantized_decomposed.choose_qparams_symmetric,
    torchao.choose_qparams_affine]
  # Each vector has one element for each channel, and the sizes that are passed are the input's.
  CHANNEL_NORMS: [aten.batch_norm, aten.native_batch_norm, aten._batch_norm_impl_index, aten._batch_norm_no_update,
    aten._batch_norm_with_update_functional, aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training, aten.batch_norm_update_stats, aten.instance_norm, aten.native_group_norm]
  # Each key has a value, and no row of the mask is so large that the scores are lost in its rounding.
  ATTENTION_KERNELS: [aten.scaled_dot_product_attention, aten._scaled_dot_product_attention_math,
    aten._scaled_dot_product_flash_attention_for_cpu, aten._fused_sdp_choice, aten._native_multi_head_attention,
    torchao.qscaled_dot_product]
  # A scale that is given beside the size leads to that size.
  SCALED_RESIZES: [aten.upsample_nearest2d.default, aten.upsample_nearest3d.default, aten.upsample_bilinear2d.default,
    aten.upsample_bicubic2d.default, aten.upsample_trilinear3d.default, aten._upsample_nearest_exact2d.default,
    aten._upsample_nearest_exact3d.default, aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default,
    aten._upsample_lanczos2d_aa.default]
  # The order `p` is low enough for the powers to fit float32.
  DISTANCES: [aten.cdist, aten._cdist_forward, aten.pairwise_distance]
  # The dims are distinct and not negative, and the last one has the length that the call says.
  FOURIER_KERNELS: [aten._fft_c2c, aten._fft_c2r, aten._fft_r2c]
  # The offsets rise and cover all the indices.
  BAG_LOOKUPS: [aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only, torchao._scaled_embedding_bag]
  # The segments are given by their lengths, and not by offsets.
  SEGMENT_REDUCTIONS: [aten.segment_reduce]
