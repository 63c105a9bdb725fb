"""The functions that a node rule's `replace:` may call, beside `aten.<op>(...)`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from engine.graph import ops
from engine.graph.evaluation.eager import EagerInterpreter
from engine.graph.facts.tensors import plain_number
from engine.graph.program import cone
from engine.graph.rewriting.decompositions import (
    attention,
    axes,
    bits,
    complex_arithmetic,
    complex_pairs,
    deformable_convolution,
    embeddings,
    fourier,
    high_ranks,
    masks,
    non_maximum_suppression,
    norms,
    padding,
    pooling,
    resampling,
    resizing,
    scatters,
    sequences,
    short_time_fourier,
    windows,
)
from engine.language.expressions.frame import Frame
from engine.language.expressions.vocabulary import Function, Namespace, by_name


def _call_op(namespace: str, frame: Frame, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    op = functools.reduce(getattr, [namespace, *name.split(".")], torch.ops)
    return frame.subject.add(op, args, {key.removesuffix("_"): value for key, value in kwargs.items()})


def stock(frame: Frame, /, *args: Any, **changes: Any) -> Any:
    """The call itself, with the given arguments replaced."""
    return frame.subject.stock(*args, **changes)


def stock_on(frame: Frame, operands: list[Any]) -> Any:
    """The call itself, with these in the place of its `inputs`."""
    return frame.subject.stock_on(operands)


def with_operand(frame: Frame, value: Any, x: Any) -> Any:
    """The op that computed a matched `value`, with `x` as its first operand."""
    return frame.subject.operand(value).with_operand(x)


def recomputed(frame: Frame, value: Any, old: Any, new: Any) -> Any:
    """`value`, computed again with `new` in the place of a matched value `old` that it comes from."""
    builder, changed = frame.subject, {old.fx: new}
    between, _ = cone([value.fx], lambda fx: old.fx < fx)
    for fx in between:
        if not changed.keys().isdisjoint(fx.all_input_nodes):
            given = torch.fx.map_arg((fx.args, fx.kwargs), lambda source: changed.get(source, source))
            changed[fx] = builder.add(fx.target, *given)
    return changed.get(value.fx, value)


def axis_by_axis(frame: Frame, x: Any, dims: list[int], arguments: list[list[Any]]) -> Any:
    """The call's op once for each of `dims`, with its own `arguments`, on `x` as `collapse_to_3d` that dim gives it."""
    op = frame.subject.call.fx.target
    steps = [lambda part, args=args: part.apply(op, *args) for args in arguments]
    return axes.axis_by_axis(x, list(zip(dims, steps, strict=True)))


def pieces(frame: Frame) -> Any:
    """The ops that torch composes the call of, so that other rules can replace them."""
    fx = frame.subject.call.fx
    return frame.subject.add(fx.target, fx.args, fx.kwargs, in_pieces=True)


def in_integers(frame: Frame) -> Any:
    """The call's result, a size with `has_integer_form`, computed without floats."""
    return frame.subject.operand(plain_number(frame.subject.call.fx.meta["val"]))


def stored(frame: Frame, x: Any = None) -> Any:
    """A constant, computed now and stored. Without `x`, it is the call's result."""
    builder = frame.subject
    known, last = builder.call.graph.values, builder.call.fx if x is None else x.fx
    _, sources = cone([last], lambda fx: fx.op != "placeholder")
    if any(fx not in known or not known[fx].folds or known[fx].stored is None for fx in sources):
        raise ValueError("the result does not come of stored tensors alone")
    values = EagerInterpreter(last.graph).run_part([last], {fx: known[fx].stored for fx in sources})
    return builder.constant(values[last])


def _on_graph(*decompositions: Callable[..., Any]) -> dict[str, Function]:
    return {run.__name__: _callable_from_rules(run) for run in decompositions}


def _callable_from_rules(run: Callable[..., Any]) -> Function:
    """A function whose first parameter is `builder` gets the builder there, and a rule leaves that argument out."""
    function = Function.of(run, implicit="builder")

    def with_builder(frame: Frame, /, *args: Any, **kwargs: Any) -> Any:
        return run(frame.subject, *args, **kwargs)

    def on_operand(frame: Frame, first: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A value that a function over the graph has found is an operand like any other.
        return run(frame.subject.operand(first), *args, **kwargs)

    return replace(function, run=with_builder if function.takes_frame else on_operand, takes_frame=True)


NAMESPACES = {
    name: Namespace(functools.partial(ops.callable_ops, name), functools.partial(_call_op, name))
    for name in ("aten", "torchao")
}
# The functions that many rules can use.
REPLACE_HELPERS = by_name(
    stock, stock_on, with_operand, recomputed, stored, pieces, in_integers, axis_by_axis
) | _on_graph(
    axes.reshape,
    axes.broadcast,
    axes.collapse_to_3d,
    axes.permuted,
    axes.transposed,
    axes.aligned,
    axes.unexpanded,
    axes.summed_product,
    high_ranks.in_3d,
    high_ranks.on_rows,
    resampling.gathered,
    resampling.interpolated,
    resampling.multiplied,
    resampling.window_maxima,
    resampling.without_infinities,
    complex_pairs.real,
    complex_pairs.imag,
    complex_pairs.parts,
    complex_pairs.from_parts,
    complex_arithmetic.to_complex,
    complex_arithmetic.linear_in,
    complex_arithmetic.bilinear_in,
    fourier.waves,
)
# Each of these is the algorithm of one bundled rule, or of a few related ones.
REPLACE_DECOMPOSITIONS = _on_graph(
    attention.attention_scores,
    attention.attention_on_shared_keys,
    masks.attention_written_out,
    masks.mask_normalized,
    bits.float_bits,
    bits.unpacked_codes,
    complex_arithmetic.on_each_part,
    complex_arithmetic.conjugate,
    complex_arithmetic.complex_div,
    complex_arithmetic.complex_reciprocal,
    complex_arithmetic.complex_square,
    complex_arithmetic.complex_exp,
    complex_arithmetic.from_polar,
    complex_arithmetic.from_pairs,
    deformable_convolution.deformed_patches,
    embeddings.bag_members,
    embeddings.bag_sums,
    embeddings.bag_means,
    embeddings.bag_maxima,
    fourier.fourier,
    short_time_fourier.centered_window,
    short_time_fourier.stft,
    short_time_fourier.istft,
    high_ranks.stack_in_3d,
    high_ranks.select_scatter_in_3d,
    high_ranks.index_in_3d,
    high_ranks.expand_in_3d,
    high_ranks.repeat_in_3d,
    high_ranks.flip_in_3d,
    high_ranks.roll_in_3d,
    high_ranks.pad_in_3d,
    non_maximum_suppression.surviving_boxes,
    non_maximum_suppression.nms,
    non_maximum_suppression.nms_after_padding,
    norms.hypot,
    norms.root_of_squares,
    norms.root_of_variance,
    padding.pad_by_gather,
    pooling.max_pool_by_slices,
    pooling.adaptive_max_by_slices,
    pooling.adaptive_max_by_masks,
    pooling.adaptive_mean_by_masks,
    pooling.adaptive_mean_of_volume,
    pooling.sum_as_product,
    pooling.sum_before_expand,
    resizing.resize_nearest,
    resizing.resize_linear,
    resizing.resize_cubic,
    resizing.resize_antialiased,
    resizing.resize_by_stored_weights,
    resizing.resize_by_stored_positions,
    scatters.scatter_reduced,
    scatters.masked_scatter,
    sequences.running_maximum,
    sequences.running_logsumexp,
    sequences.stable_sort,
    sequences.split_around_empty_parts,
    windows.im2col,
    windows.col2im,
)
REPLACE_FUNCTIONS = REPLACE_HELPERS | REPLACE_DECOMPOSITIONS
