# yaml-language-server: $schema=../../schema/rules.schema.json
# Groups of ops that reveal what a model's input or output means. They keep generated inputs valid, and let `verify`
# recognize logits. The program is read as it was exported, so in-place ops are listed too.
format: 3
groups:
  # An integer input that reaches one of these holds ids, which must stay within the table.
  TABLE_LOOKUPS: [aten.embedding]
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
