"""The operator samples that the sweeps draw."""

from __future__ import annotations

import random
from collections.abc import Iterator

import torch

from engine.authoring.fuzz.operator_samples import OperatorSample, is_comparable, samples_of
from engine.torch_internals import operator_infos

_DTYPES = [torch.float32] * 4 + [torch.int64, torch.int32, torch.bool, torch.float16]
_MOST_ELEMENTS = 20_000


def samples(seed: int, per_op: int, pattern: str = "") -> Iterator[OperatorSample]:
    """Up to `per_op` for each op whose name holds one of the words in `pattern`, over a mix of dtypes."""
    rng, infos = random.Random(seed), operator_infos()
    torch.manual_seed(seed)
    for info in filter(is_comparable, rng.sample(infos, len(infos))):
        dtypes = [dtype for dtype in _DTYPES if info.supports_dtype(dtype, "cpu")]
        if dtypes and any(word in info.full_name for word in pattern.split(",")):
            wanted = rng.choices(dtypes, k=per_op)
            for dtype in dict.fromkeys(wanted):
                found = list(filter(_is_small_and_dense, samples_of(info, dtype)))
                yield from rng.sample(found, min(len(found), wanted.count(dtype)))


def _is_small_and_dense(sample: OperatorSample) -> bool:
    return all(each.layout == torch.strided and each.numel() <= _MOST_ELEMENTS for each in sample.tensors)
