# yaml-language-server: $schema=../../schema/rules.schema.json
# How `mask_normalized` reads the ops that it takes a mask out of. ../definitions.yaml has the larger groups.
format: 3
groups:
  # Of MASK_SUMS, these negate their second operand.
  MASK_SUBTRACTIONS: [aten.sub.Tensor, aten.sub.Scalar]
  # Of MASK_FILLS, these write `value` into `self` where `mask` holds. The others choose by a `condition`.
  MASKED_FILLS: [aten.masked_fill]
  # Of MASK_RESHAPES, these change the shape.
  MASK_VIEWS: [aten.view.default, aten._unsafe_view]
