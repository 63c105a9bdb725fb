# yaml-language-server: $schema=../../schema/rules.schema.json
# What each op does to the largest magnitude of an integer, which rules read as `bound`. Here a and b are the bounds of
# the first two operands, and n is the number of elements that go into each element of the result. An op that is not
# listed only moves or picks its operands' values, so its bound is the largest of theirs.
format: 3
groups:
  # a + b
  BOUND_SUMS: [aten.add, aten.sub, aten.rsub]
  # a * b
  BOUND_PRODUCTS: [aten.mul, aten.outer, aten.kron, aten.lcm]
  # a * a
  BOUND_SQUARES: [aten.square]
  # a ** b
  BOUND_POWERS: [aten.pow]
  # a * 2 ** b
  BOUND_LEFT_SHIFTS: [aten.bitwise_left_shift, aten.__lshift__]
  # a / b and a / 2 ** b, by the smallest element of a constant. Any other divisor may be 1.
  BOUND_QUOTIENTS: [aten.div, aten.true_divide, aten.floor_divide]
  BOUND_RIGHT_SHIFTS: [aten.bitwise_right_shift, aten.__rshift__]
  # b
  BOUND_REMAINDERS: [aten.remainder, aten.fmod]
  # All bits up to the highest of a and b. A constant that is not negative limits an `and`.
  BOUND_BIT_MASKS: [aten.bitwise_and, aten.__and__]
  BOUND_BIT_MIXES: [aten.bitwise_or, aten.bitwise_xor, aten.__or__, aten.__xor__]
  # The larger of the two limits, if both are given.
  BOUND_CLAMPS: [aten.clamp, aten.clip]
  # a * n
  BOUND_TOTALS: [aten.sum, aten.cumsum, aten.trace]
  # a ** n
  BOUND_REPEATED_PRODUCTS: [aten.prod, aten.cumprod]
  # The product of all operands, times the length that is summed over.
  BOUND_SUMS_OF_PRODUCTS: [aten.mm, aten.bmm, aten.matmul, aten.mv, aten.dot, aten.einsum, aten.linear, aten.addmm,
    aten.linalg_vecdot, aten.addcmul]
  # The target, plus every element of the source, unless an argument says that they are not added.
  BOUND_SCATTERED_SUMS: [aten.scatter_add, aten.index_add, aten.scatter_reduce, aten.index_put]
  # The last result holds positions in the first operand.
  BOUND_POSITIONS: [aten.argmax, aten.argmin, aten.argsort, aten.nonzero, aten.topk, aten.sort, aten.max.dim,
    aten.min.dim]
  # The first operand gives only a shape, or is overwritten.
  BOUND_WITHOUT_SELF: [aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like, aten.new_zeros, aten.new_ones,
    aten.new_full, aten.new_empty, aten.fill, aten.copy, aten.sign]
  # A float is followed only through these, on its way to an integer.
  BOUND_FLOAT_STEPS: [BOUND_SUMS, BOUND_PRODUCTS, BOUND_QUOTIENTS, BOUND_CLAMPS, MOVES, aten.floor, aten.ceil, aten.round,
    aten.trunc, aten.abs, aten.neg, aten.scalar_tensor]
  # An index is within its tensor, or the model raises. So is what these ops compute only to make an index.
  BOUND_INDEX_STEPS: [BOUND_SUMS, BOUND_PRODUCTS, BOUND_TOTALS, MOVES, aten.neg]
  # An input that reaches one of these holds ids, even if its samples have only zeros and ones.
  BOUND_HASH_STEPS: [BOUND_REMAINDERS, BOUND_BIT_MIXES, BOUND_LEFT_SHIFTS, BOUND_RIGHT_SHIFTS]
