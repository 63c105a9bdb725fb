"""Finds which of the model's float weights each compressed weight of a file was made from.

A file does not name its weights, so they are matched by value. The model with the file's weights is then the reference
for the conversion, and a fault shows however small it is beside the compression's loss.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.graph.program import weights_of
from engine.numerics.interpreter.execution import NotChecked, decompressed, is_compressed
from engine.runtime.execution.delegates import SavedDelegate

# A compressed weight has at least this cosine with its source. With 2 bits it is about 0.9, and by chance near 0.
_LEAST_COSINE = 0.6
_COMPARED_ELEMENTS = 8192
# Rows have scales of their own if those explain the values this many times better than one power of two does.
_BETTER_BY_ROW = 1.5
_MOST_ROWS_TO_SEARCH = 16384


@dataclass
class MatchedWeights:
    # By the memory of a float weight: its values as the file has them.
    values: dict[int, Tensor] = field(default_factory=dict)
    # False if the backend's quantizer made a weight that was not found, or whose scale had to be estimated.
    is_exact: bool = True


def match_weights(programs: Mapping[str, Any], delegates: Iterable[SavedDelegate]) -> MatchedWeights:
    matched, sources = MatchedWeights(), None
    for delegate in delegates:
        for stored in _compressed_weights(delegate):
            sources = sources if sources is not None else _float_weights(programs)
            if found := _best_source(stored, sources):
                source, values = found
                by_row = _with_scales_by_row(values, source)
                matched.values[source.data_ptr()] = values if by_row is None else by_row
                matched.is_exact &= by_row is None or not delegate.quantized
            elif delegate.quantized:
                matched.is_exact &= _match_rows(stored, sources, matched.values)
    return matched


def _compressed_weights(delegate: SavedDelegate) -> Iterator[Tensor]:
    for op in filter(is_compressed, delegate.saved.function.operations):
        if not all(map(is_compressed, op.outputs[-1].child_ops)):
            try:
                yield decompressed(op)[-1].float()
            except NotChecked:  # Running the delegate reports this.
                continue


def _float_weights(programs: Mapping[str, Any]) -> list[Tensor]:
    found = {}
    for program in programs.values():
        data, placeholders = weights_of(program), program.graph.find_nodes(op="placeholder")
        for spec, fx in zip(program.graph_signature.input_specs, placeholders, strict=True):
            tensor = data.get(spec.target) if fx.users else None
            if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_floating_point() and tensor.dim():  # type: ignore[union-attr]
                found[tensor.data_ptr()] = tensor.detach()  # type: ignore[union-attr]
    return list(found.values())


def _best_source(stored: Tensor, sources: list[Tensor]) -> tuple[Tensor, Tensor] | None:
    """Returns the source, and the stored values in its layout and at its scale."""
    best, highest = None, _LEAST_COSINE
    layouts = [stored, stored.mT] if stored.dim() == 2 else [stored]
    for source in (source for source in sources if source.numel() == stored.numel()):
        for values in (each.view(source.shape) if each is stored else each for each in layouts):
            if values.shape == source.shape and (cosine := _likeness(values, source)) > highest:
                best, highest = (source, values), cosine
    if best is None:
        return None
    # The float16 fit scales a weight by a power of two.
    source, values = best
    ratio = float(_sample(values).norm() / _sample(source).norm())
    exponent = round(math.log2(ratio)) if 0 < ratio < math.inf else 0
    return source, values / 2.0**exponent if exponent else values


def _sample(tensor: Tensor) -> Tensor:
    """Returns some evenly spaced rows."""
    rows = tensor[:: max(min(tensor.numel() // _COMPARED_ELEMENTS, len(tensor) // 8), 1)].float()
    return rows.reshape(len(rows) if tensor.dim() > 1 else 1, -1)


def _likeness(values: Tensor, source: Tensor) -> float:
    """The mean cosine of their rows, whatever the scale or the sign of each is. Rows of zeros do not count."""
    ours, theirs = _sample(values), _sample(source)
    return float(functional.cosine_similarity(ours, theirs, eps=1e-30)[ours.any(1)].abs().mean().nan_to_num())


def _with_scales_by_row(values: Tensor, source: Tensor) -> Tensor | None:
    """If a pass folded a batch norm into the weight before it was compressed, returns the values without that."""

    def fitted(ours: Tensor, theirs: Tensor) -> Tensor:
        return ((ours * theirs).sum(1, True) / theirs.square().sum(1, True)).nan_to_num(1, 1, 1)

    ours, theirs = _sample(values), _sample(source)
    scales = fitted(ours, theirs)
    if (
        source.dim() < 2
        or (ours - theirs).norm() <= _BETTER_BY_ROW * (ours / scales - theirs).nan_to_num(0, 0, 0).norm()
    ):
        return None
    ours, theirs = values.flatten(1), source.flatten(1).float()
    scales = fitted(ours, theirs)
    # A symmetric quantizer keeps each row's peak, which gives the scale exactly. The fit is off by the rounding noise.
    by_peak = ours.abs().amax(1, True) / theirs.abs().amax(1, True) * scales.sign()
    noise = (ours - scales * theirs).norm(dim=1, keepdim=True) / theirs.norm(dim=1, keepdim=True)
    scales = torch.where((by_peak - scales).abs() <= 4 * noise / math.sqrt(ours.shape[1]), by_peak, scales)
    return torch.where(scales != 0, ours / scales, theirs).reshape(source.shape)


def _match_rows(stored: Tensor, sources: list[Tensor], values: dict[int, Tensor]) -> bool:
    """Finds the rows of a weight that the converter cut, joined or reordered, as it does the gates of an LSTM."""
    alike = [source for source in sources if source.dim() == stored.dim() == 2 and source.shape[1] == stored.shape[1]]
    if not alike or len(stored) + sum(map(len, alike)) > _MOST_ROWS_TO_SEARCH:
        return False
    rows = torch.cat(alike).float()
    distances, nearest = torch.cdist(stored, rows).min(1)
    if (distances > (1 - _LEAST_COSINE) * rows[nearest].norm(dim=1)).any():
        return False
    owners = torch.cat([torch.full([len(source)], number) for number, source in enumerate(alike)])
    places = torch.cat([torch.arange(len(source)) for source in alike])
    for number in owners[nearest].unique().tolist():
        own, source = owners[nearest] == number, alike[number]
        changed = values[source.data_ptr()] = values.get(source.data_ptr(), source).float().clone()
        changed[places[nearest][own]] = stored[own]
    return True
