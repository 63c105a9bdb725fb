# yaml-language-server: $schema=../../schema/rules.schema.json
# How compression finds a model's learned weights.
format: 3
groups:
  # A parameter is a weight that can be compressed if one of these reads it. The first multiply by its rows, the second
  # by its columns, and the third pick some of its rows. Convolutions count too.
  PRODUCTS_BY_ROWS: [aten.linear]
  PRODUCTS_BY_COLUMNS: [aten.mm, aten.addmm, aten.matmul, aten.bmm, aten.baddbmm]
  ROW_SELECTIONS: [aten.embedding, aten.index, aten.index_select]
  OTHER_WEIGHT_READERS: [CONVOLUTIONS, aten.einsum]
  # The backend's weight quantizer leaves a table alone if only these read it.
  MIL_TABLE_LOOKUPS: [mil.gather]
