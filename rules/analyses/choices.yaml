# yaml-language-server: $schema=../../schema/rules.schema.json
# Ops that make a discrete choice from floats. Near a tie, rounding decides the choice, and either outcome is right.
format: 3
groups:
  # These pick positions along an axis. The first return only the positions, and the second their values before them.
  POSITION_CHOICES: [aten.argmax, aten.argmin, aten.argsort]
  VALUE_AND_POSITION_CHOICES: [aten.topk, aten.sort, aten.max.dim, aten.min.dim]
  MIL_POSITION_CHOICES: [mil.reduce_argmax, mil.reduce_argmin, mil.argsort, mil.topk]
  # These decide on which side of a threshold each element lies.
  THRESHOLD_CHOICES: [aten.lt, aten.le, aten.gt, aten.ge, aten.floor, aten.ceil, aten.round, aten.trunc, aten.sign]
  MIL_THRESHOLD_CHOICES: [mil.less, mil.less_equal, mil.greater, mil.greater_equal, mil.floor, mil.ceil, mil.round,
    mil.sign]
  # So do these, if their result is an integer.
  CASTS: [aten.to, aten._to_copy]
  MIL_CASTS: [mil.cast]
