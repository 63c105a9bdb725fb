"""The functions that a node rule's `replace:` may call, beside `aten.<op>(...)`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from engine.graph import ops
from engine.graph.evaluation.eager import EagerInterpreter
from engine.graph.facts.tensors import plain_number
from engine.graph.program import cone
from engine.graph.rewriting.decompositions import (
    axes,
    complex_pairs,
    deformable_convolution,
    fourier,
    masks,
    non_maximum_suppression,
    resampling,
    scatters,
)
from engine.language.expressions.frame import Frame
from engine.language.expressions.vocabulary import Function, Namespace


def _call_op(namespace: str, frame: Frame, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    op = functools.reduce(getattr, [namespace, *name.split(".")], torch.ops)
    return frame.subject.add(op, args, {key.removesuffix("_"): value for key, value in kwargs.items()})


def stock(frame: Frame, *args: Any, **changes: Any) -> Any:
    """The call itself, with the given arguments replaced."""
    call = frame.subject.call
    changes = dict(zip(call.parameter_names, args, strict=False)) | changes
    return frame.subject.add(
        call.fx.target, *ops.with_arguments(call.target_name, call.fx.args, call.fx.kwargs, changes)
    )


def stock_on(frame: Frame, operands: list[Any]) -> Any:
    """The call itself, with these in the place of its `inputs`."""
    call = frame.subject.call
    new = dict(zip(call.reads, operands, strict=True))
    given = torch.fx.map_arg((call.fx.args, call.fx.kwargs), lambda fx: new[call.graph.values[fx]])
    return frame.subject.add(call.fx.target, *given)


def with_operand(frame: Frame, value: Any, x: Any) -> Any:
    """The op that computed a matched `value`, with `x` as its first operand."""
    return frame.subject.add(value.fx.target, (x, *value.fx.args[1:]), value.fx.kwargs)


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


def waves(frame: Frame, length: int, count: int) -> Any:
    """The cosines and the sines of the first `count` frequencies over `length` samples, each `[count, length]`."""
    return fourier.waves(frame.subject, length, count)


def parts(frame: Frame, x: Any) -> list[Any]:
    """The real and the imaginary part of any tensor or number, in the dtype of the parts of the call's result."""
    return complex_pairs.parts(frame.subject.operand(x), frame.subject.call.fx.meta["val"].dtype.to_real())


def from_parts(frame: Frame, re: Any, im: Any) -> Any:
    """The call's complex result. Each part is a number, or a tensor that broadcasts to it."""
    return complex_pairs.from_parts(frame.subject, re, im)


def without_infinities(x: Any) -> Any:
    """`x` with 30,000 of the same sign for each infinity, so that a product with a weight of 0 is not NaN."""
    aten = torch.ops.aten
    return (abs(x) == math.inf).apply(aten.where.self, x.apply(aten.clamp.default, -30000.0, 30000.0), x)


def _on_call(run: Callable[..., Any], parameters: str, **options: bool) -> tuple[str, Function]:
    doc = " ".join((run.__doc__ or "").split())
    return run.__name__, Function(run, "any", f"{run.__name__}({parameters})", doc, takes_frame=True, **options)


def _helper(run: Callable[..., Any], parameters: str) -> tuple[str, Function]:
    """A value that a function over the graph has found is an operand like any other."""

    @functools.wraps(run)
    def on_operands(frame: Frame, first: Any, *args: Any) -> Any:
        return run(frame.subject.operand(first), *args)

    return _on_call(on_operands, parameters)


NAMESPACES = {
    name: Namespace(functools.partial(ops.callable_ops, name), functools.partial(_call_op, name))
    for name in ("aten", "torchao")
}
REPLACE_FUNCTIONS = dict(
    [
        _on_call(stock, "first, ..., name=value", names_arguments=True),
        _on_call(stock_on, "operands"),
        _on_call(with_operand, "value, x"),
        _on_call(recomputed, "value, old, new"),
        _on_call(stored, "x"),
        _on_call(pieces, ""),
        _on_call(in_integers, ""),
        _helper(axes.reshape, "x, shape"),
        _helper(axes.broadcast, "x, shape"),
        _helper(axes.collapse_to_3d, "x, dims"),
        _helper(axes.permuted, "x, order"),
        _helper(axes.aligned, "operands, last"),
        _on_call(axis_by_axis, "x, dims, arguments"),
        _helper(axes.unexpanded, "x, dims"),
        _helper(axes.summed_product, "a, b, dim"),
        _helper(resampling.gathered, "x, indices"),
        _helper(resampling.interpolated, "x, taps"),
        _helper(resampling.multiplied, "x, matrices"),
        _helper(resampling.window_maxima, "x, masks"),
        _helper(resampling.running_maximum, "x, dim, longest"),
        _helper(resampling.running_logsumexp, "x, dim, longest"),
        _helper(scatters.scatter_reduced, "x, dim, index, src, reduce, include_self"),
        _helper(deformable_convolution.deformed_patches, "x, offset, mask, kernel, geometry, groups"),
        _helper(non_maximum_suppression.surviving_boxes, "boxes, scores, iou_threshold, slots"),
        _helper(masks.mask_normalized, "x, dim"),
        _helper(masks.attention_written_out, "query, key, value, mask, scale"),
        _helper(without_infinities, "x"),
        _helper(complex_pairs.real, "x"),
        _helper(complex_pairs.imag, "x"),
        _on_call(parts, "x"),
        _on_call(from_parts, "re, im"),
        _helper(fourier.fourier, "x, axes, lengths, inverse, power, like"),
        _on_call(waves, "length, count"),
    ]
)
