"""How much an error in a weight changes the model's results.

An error E in a layer's weight changes its output by E x. The gradient g of a random probe of the results says how much
that matters. So the expected squared change is the sum of E H E^T over the rows, where H sums |g|^2 x x^T over tokens.
"""

from __future__ import annotations

import torch
from torch import Tensor

# A layer with more inputs keeps only the diagonal of H, which would otherwise take more than 85 MB.
_MOST_CORRELATED_INPUTS = 4608
# One token counts at most this many times the average, so that a few do not stand for all.
_HEAVIEST_TOKEN = 8
# H is blended with its diagonal: always by the first share, and by the second for each input that a token must cover.
_LEAST_DAMPING, _DAMPING_BY_SCARCITY = 0.01, 0.25


class Sensitivity:
    def __init__(self, rows: int, columns: int) -> None:
        self._correlated: Tensor | None = None
        # The part of H that has no correlations, as for a table whose rows are looked up.
        self._diagonal = torch.zeros(columns)
        self._row_sums = torch.zeros(rows)
        self._tokens = 0

    def add_products(self, inputs: Tensor, gradients: Tensor) -> None:
        """Both have a row for each token. `gradients` may cover only some of the weight's rows."""
        energies = gradients.square().sum(1)
        capped = energies.clamp(max=_HEAVIEST_TOKEN * float(energies.mean()))
        weighted = inputs * (capped * energies.sum() / capped.sum().clamp(min=1e-30)).sqrt()[:, None]
        if len(self._diagonal) > _MOST_CORRELATED_INPUTS:
            self._diagonal += weighted.square().sum(0)
        elif self._correlated is None:
            self._correlated = weighted.T @ weighted
        else:
            self._correlated.addmm_(weighted.T, weighted)
        if gradients.shape[1] == len(self._row_sums):
            self._row_sums += inputs.square().sum(1) @ gradients.square()
        self._tokens += len(inputs)

    def add_uncorrelated(self, by_column: Tensor | float) -> None:
        self._diagonal += by_column

    @property
    def is_known(self) -> bool:
        return self._correlated is not None or bool(self._diagonal.any())

    def row_shares(self) -> Tensor:
        """They sum to 1. Half is spread evenly, since other inputs will use rows that the samples did not."""
        total, even = float(self._row_sums.sum()), torch.full_like(self._row_sums, 1 / len(self._row_sums))
        return (self._row_sums / total + even) / 2 if total > 0 else even

    def hessian(self) -> Tensor:
        """Returns H for inputs that the samples did not show: a matrix, or its diagonal as a vector."""
        if self._correlated is None:
            return self._diagonal + _LEAST_DAMPING * self._diagonal.mean()
        diagonal = self._correlated.diagonal()
        damping = _LEAST_DAMPING + _DAMPING_BY_SCARCITY * len(diagonal) / self._tokens
        # The median covers inputs that were idle on the samples, and is not led by a few huge ones.
        prior = diagonal + diagonal.median() / 2 + 1e-6 * diagonal.mean()
        return (self._correlated + torch.diag(damping * prior)) / (1 + damping) + torch.diag(self._diagonal)

    def loss(self, error: Tensor) -> float:
        """The expected squared change of the results on the samples, for this error of the weight's matrix."""
        by_row = error.square() @ self._diagonal
        if self._correlated is not None:
            by_row += ((error @ self._correlated) * error).sum(1)
        return float(by_row @ self.row_shares())
