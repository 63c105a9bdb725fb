# yaml-language-server: $schema=../../schema/rules.schema.json
# Ops that need care when a repair is compared with its original, in a lowering or in `engine test`.
format: 3
groups:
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
