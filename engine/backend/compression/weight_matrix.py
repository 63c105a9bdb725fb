"""A learned weight as a matrix with a row for each output channel, and where its scales or palettes go."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from engine.language.rules.weight_formats import BLOCKWISE_TARGET, WeightFormat

# Rows share a palette until the palettes cost at most this many bits for each weight.
_PALETTE_BITS_A_WEIGHT = 0.15
_FLOAT16_BYTES = 2


@dataclass(eq=False)
class LearnedWeight:
    tensor: Tensor
    # Its names in the methods' state dicts. A tied weight has several.
    names: list[str] = field(default_factory=list)
    # Whether its last two axes are the inputs and then the outputs, as for `mm`.
    transposed: bool = False
    # How many leading axes count channels. A stack of matrices has more than one.
    channel_axes: int = 1

    @property
    def module(self) -> str:
        return self.names[0].rpartition(".")[0] or self.names[0]

    @property
    def _shape(self) -> list[int]:
        return list((self.tensor.mT if self.transposed else self.tensor).shape)

    @property
    def rows(self) -> int:
        return math.prod(self._shape[: self.channel_axes])

    @property
    def columns(self) -> int:
        return self.tensor.numel() // self.rows

    def as_matrix(self, tensor: Tensor | None = None) -> Tensor:
        """Returns its values, or those of another tensor of its shape."""
        tensor = self.tensor.detach() if tensor is None else tensor
        return (tensor.mT if self.transposed else tensor).reshape(self.rows, self.columns).float()

    def columns_per_scale(self, chosen: WeightFormat) -> int:
        """A block has whole input channels, and divides a row evenly."""
        channels = self._shape[self.channel_axes]
        lengths = (n * (self.columns // channels) for n in range(1, channels + 1) if channels % n == 0)
        return next((length for length in lengths if length >= (chosen.block or math.inf)), self.columns)

    def rows_per_palette(self, chosen: WeightFormat, ios: int) -> int:
        if ios < BLOCKWISE_TARGET:
            return self.rows
        channels, least = self._shape[self.channel_axes - 1], 16 * 2**chosen.bits / _PALETTE_BITS_A_WEIGHT
        return next((n for n in range(1, channels) if channels % n == 0 and n * self.columns >= least), channels)

    def can_be(self, chosen: WeightFormat, ios: int) -> bool:
        """An older target has scales along one axis only, and a stack of matrices needs two."""
        return chosen.ios <= ios and (chosen.kind != "integer" or self.channel_axes == 1 or ios >= BLOCKWISE_TARGET)

    def bytes_as(self, chosen: WeightFormat, ios: int) -> int:
        floats = 0
        if chosen.kind == "integer":
            floats = self.tensor.numel() // self.columns_per_scale(chosen)
        elif chosen.kind == "palette":
            floats = self.rows // self.rows_per_palette(chosen, ios) * 2**chosen.bits
        return math.ceil(self.tensor.numel() * chosen.bits / 8) + _FLOAT16_BYTES * floats

    def from_matrix(self, matrix: Tensor) -> Tensor:
        """Gives the weight's own axes to a matrix with a value for each element, or for each block of elements.

        Further axes of `matrix`, such as a palette's, stay at the end.
        """
        shape, (rows, columns, *further) = self._shape, matrix.shape
        *stack, _ = shape[: self.channel_axes]
        channels = [*stack, rows // math.prod(stack)] if rows > 1 else [1] * self.channel_axes
        inputs = shape[self.channel_axes :]
        blocks = inputs if columns == self.columns else [columns] + [1] * (len(inputs) - 1)
        tensor = matrix.reshape(*channels, *blocks, *further)
        last = len(shape) - 1
        return (tensor.transpose(last - 1, last) if self.transposed else tensor).clone(
            memory_format=torch.contiguous_format
        )
