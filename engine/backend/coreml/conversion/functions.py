"""The functions that a rule's `convert:`, or a `replace:` on MIL, may call beside `mil.<op>(...)`."""

from __future__ import annotations

from engine.backend.coreml.conversion import helpers
from engine.backend.coreml.conversion.decompositions import (
    attention,
    bits,
    device_workarounds,
    elementwise,
    indexing,
    masks,
    non_maximum_suppression,
    normalization,
    padding,
    reductions,
    windows,
)
from engine.backend.coreml.conversion.tensors import cast, promote
from engine.backend.coreml.weights import constexpr_ops
from engine.language.expressions.vocabulary import Function, by_name

# The functions that many rules can use.
MIL_HELPERS = {
    "cast": Function(
        cast,
        "any",
        "cast(x, dtype)",
        "Casts a tensor, number or list to bool, int32 or float32, whichever fits `dtype`.",
    ),
    "promote": Function(promote, "any", "promote(items)", "Tensors and numbers in their common dtype."),
    **by_name(
        helpers.where,
        helpers.reshape,
        helpers.broadcast,
        helpers.fill,
        helpers.from_start,
        helpers.cut,
        helpers.cropped,
        helpers.affine,
        helpers.pad_exactly,
        helpers.typed,
        indexing.put,
        indexing.scattered,
    ),
}
# Each of these is the algorithm of one bundled rule, or of a few related ones.
MIL_DECOMPOSITIONS = by_name(
    attention.repeat_heads,
    bits.bitwise_and,
    bits.power_of_two,
    constexpr_ops.dequantized,
    constexpr_ops.palettized,
    device_workarounds.join_constants,
    device_workarounds.clip_to_codes,
    elementwise.scaled_elu,
    elementwise.acosh,
    elementwise.asinh,
    elementwise.atan2,
    elementwise.fmod,
    indexing.gather_in_pieces,
    indexing.diagonal,
    indexing.as_strided,
    masks.absorbed,
    masks.absorbed_queries,
    masks.saturate,
    masks.saturate_at_run_time,
    masks.saturate_masked_rows,
    masks.unsaturate,
    non_maximum_suppression.nms_in_slots,
    normalization.rms_norm,
    normalization.layer_norm_with_statistics,
    normalization.group_norm,
    normalization.batch_norm,
    padding.pad_at_run_time,
    padding.with_output_padding,
    reductions.log_softmax,
    reductions.logsumexp,
    reductions.pairwise_distances,
    windows.adaptive_mean,
    windows.windows,
)
MIL_FUNCTIONS = MIL_HELPERS | MIL_DECOMPOSITIONS
