"""Estimates the bytes that a delegate's constants take in the file, before anything is converted."""

from __future__ import annotations

from collections.abc import Hashable

from engine.graph.facts.graph import Graph
from engine.graph.facts.nodes import Call, Value
from engine.graph.op_groups import ops_in_group
from engine.language.expressions.unknowns import as_size
from engine.language.expressions.vocabulary import FLOAT_DTYPES
from engine.language.rules.weight_formats import BLOCKWISE_TARGET, INDEX_BITS

# Core ML has nothing wider.
WIDEST_BYTES = 4
_CODE_DTYPES = ("int8", "uint8")

StoredSizes = dict[Hashable, int]


def elements_of(value: Value) -> int:
    """At the example's sizes."""
    count = as_size(value.numel)
    return int(getattr(count, "example", 0))


def bytes_of(value: Value) -> int:
    """As Core ML holds it, without compression."""
    if value.dtype in FLOAT_DTYPES:
        is_half = value.graph.environment.precision == "fp16" or value.dtype == "float16"
        return elements_of(value) * (2 if is_half else WIDEST_BYTES)
    return elements_of(value) * (1 if value.dtype in (*_CODE_DTYPES, "bool") else WIDEST_BYTES)


def makes_constants(call: Call) -> bool:
    """Whether coremltools computes its results during the conversion."""
    return bool(call.makes) and call.can_fold and all(value.folds for value in call.reads)


class WeightSizes:
    """coremltools stores what constants compute, and not what they are computed from, except for compressed weights."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._compressed: dict[Value, StoredSizes] = {}
        for call in filter(makes_constants, graph.calls):
            if call.target_name in ops_in_group("DECOMPRESSIONS"):
                codes, *others = call.reads
                parts = {self._key(value): bytes_of(value) for value in others}
                parts[self._key(codes)] = -(-elements_of(codes) * self._code_bits(call) // 8)
            else:
                parts = {key: size for value in call.reads for key, size in self._compressed.get(value, {}).items()}
            self._compressed |= dict.fromkeys(call.makes, parts) if parts else {}

    def stored_for(self, constant: Value) -> StoredSizes:
        """The arrays that a delegate stores to have this value. Equal keys mean one array."""
        return self._compressed.get(constant) or {self._key(constant): bytes_of(constant)}

    def _key(self, value: Value) -> Hashable:
        # A tied weight may have a placeholder for each of its names.
        if value.stored is not None and not value.stored.is_meta and value.stored.numel():
            return value.stored.data_ptr(), value.form
        return self._graph.expressions[value]

    def _code_bits(self, decompression: Call) -> int:
        codes, *others = decompression.reads
        if decompression.target_name in ops_in_group("PALETTE_LOOKUPS"):
            entries = others[0].shape[-2] if others and others[0].rank > 1 else 256
            return next((bits for bits in INDEX_BITS if 2**bits >= entries), 8)
        data = codes.data() if self._graph.environment.ios >= BLOCKWISE_TARGET else None
        if data is None or data.is_meta or not data.numel() or codes.dtype not in _CODE_DTYPES:
            return 8
        low, high = map(int, data.aminmax())
        return 4 if (low >= -8 and high <= 7) or (low >= 0 and high <= 15) else 8
