"""Follows the largest magnitude of each integer through a graph. rules/analyses/integers.yaml has each op's effect."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any

import torch

from engine.graph import ops
from engine.graph.facts.tensors import plain_number
from engine.graph.op_groups import ops_in_group
from engine.language.expressions.unknowns import UNKNOWN, as_size
from engine.language.expressions.vocabulary import FLOAT_DTYPES, INT_DTYPES

INT32_MAX = 2**31 - 1
# Assumed of an integer that nothing else bounds. It covers the ids of a vocabulary of 262,144 tokens.
ORDINARY_ID = 2**18
# Assumed of a size without an upper bound.
ORDINARY_SIZE = 2**15
# An input may be this many times as large as in the samples.
SAMPLE_MARGIN = 4
_INT64_LIMIT = 2**63
# A buffer that still grows by more than this factor with each call is followed for another call.
_STATE_GROWTH, _STATE_CALLS = 1.5, 40
# What the schemas call the arguments that say where an op reads or writes.
_INDEX_ARGUMENTS = ("index", "indices")


def integer_inputs(calls: Iterable[Sequence[Any]]) -> dict[int, float]:
    """For each position at which these calls pass an integer tensor, its largest magnitude."""
    found: dict[int, float] = {}
    for position, data in (pair for inputs in calls for pair in enumerate(inputs)):
        if torch.is_tensor(data) and data.dtype in (torch.int32, torch.int64) and not data.is_meta:
            found[position] = max(_magnitude(data), found.get(position, 0))
    return found


def integer_bounds(calls: Sequence[Any], writes: Mapping[Any, Any], constants: Container[Any]) -> dict[Any, float]:
    """The bound of each integer that these calls read or make. `writes` has each buffer's new value."""
    walk = _Walk(calls, constants)
    for _ in range(_STATE_CALLS):
        walk.run()
        states = {state: walk.bound(new) for state, new in writes.items() if state.dtype in INT_DTYPES}
        grown = {state: bound for state, bound in states.items() if bound > _STATE_GROWTH * walk.bound(state)}
        if not grown:
            break
        walk.bounds.update(grown)
    return walk.bounds


class _Walk:
    def __init__(self, calls: Sequence[Any], constants: Container[Any]) -> None:
        self.bounds: dict[Any, float] = {}
        self._constants = constants
        self._calls: list[Any] = []
        self._indices: set[Any] = set()
        self._hashed: set[Any] = set()
        floats: set[Any] = set()
        for call in reversed(calls):
            is_float_step = _is_in(call, "BOUND_FLOAT_STEPS")
            makes = [v for v in call.makes if v.dtype in INT_DTYPES or (is_float_step and v in floats)]
            if makes:
                self._calls.append(call)
                floats.update(value for value in call.reads if is_float_step and value.dtype in FLOAT_DTYPES)
                if _is_in(call, "BOUND_HASH_STEPS") or self._hashed.intersection(makes):
                    self._hashed.update(_operands(call, tensors_only=True))
                self._indices.update(filter(self._is_index, makes))
            for value in call.reads:
                if value.made_by is None and value.dtype in INT_DTYPES:
                    self.bounds[value] = 0
        self._calls.reverse()
        self.bounds = {value: self._given(value) for value in self.bounds}

    def run(self) -> None:
        for call in self._calls:
            for value in call.makes:
                self.bounds[value] = self._computed(call, value)

    def bound(self, operand: Any) -> float:
        """Of a value or of a number. A float that is not followed counts as 1, so that only its factors matter."""
        if isinstance(operand, int | float):
            return _magnitude(operand)
        if operand.is_size:
            return largest_size(plain_number(operand.meta))
        if operand not in self.bounds and not operand.made_by and (data := self.data(operand)) is not None:
            self.bounds[operand] = _magnitude(data)
        return self.bounds.get(operand, ORDINARY_ID if operand.dtype in INT_DTYPES else 1)

    def data(self, operand: Any) -> Any:
        if isinstance(operand, int | float):
            return torch.tensor(operand, dtype=torch.float64)
        data = operand.folded if operand in self._constants else None
        return None if data is None or data.is_meta else data

    def _given(self, value: Any) -> float:
        """The bound of a weight, a buffer or an input."""
        if value.stored is None or value.stored.is_meta:
            seen = value.sampled_magnitude
        elif value.stored.element_size() == 1:  # Compressed weights are too large to read for this.
            return _dtype_limit(value)
        elif value.role == "weight":
            return _magnitude(value.stored)
        else:
            seen = _magnitude(value.stored)
        if seen is not None and seen > INT32_MAX:
            return seen
        if (rows := _table_rows(value)) is not None:
            return rows
        if seen == 1 and value.stored is None and value not in self._hashed:  # It is a mask.
            return 1
        return min(max(ORDINARY_ID, SAMPLE_MARGIN * (seen or 0)), INT32_MAX, _dtype_limit(value))

    def _computed(self, call: Any, value: Any) -> float:
        operands = _operands(call)
        if value is call.makes[-1] and _is_in(call, "BOUND_POSITIONS"):
            return _longest(operands[0]) if len(call.makes) > 1 else min(_count(operands[0]), INT32_MAX)
        if call.namespace == "higher_order":
            operands = [*call.reads, *(made for made in self.bounds if made.made_by and made.made_by.branch)]
        bounds = [self.bound(operand) for operand in operands]
        formula = _formulas().get(call.target_name)
        bound = formula(self, call, operands, bounds) if formula and bounds else max(bounds, default=1)
        if value.dtype in INT_DTYPES and any(_is_computed_float(each, self._constants) for each in operands):
            bound = max(bound, ORDINARY_ID)
        if bound > INT32_MAX and (data := self.data(value)) is not None:
            bound = _magnitude(data)
        if value in self._indices and max(bounds, default=0) <= INT32_MAX:
            bound = min(bound, INT32_MAX)
        # An op with a number beyond 32 bits cannot be written in 32, whatever its result.
        written = [_magnitude(number) for number in operands if type(number) is int]
        return min(max([bound, *(number for number in written if number > INT32_MAX)]), _dtype_limit(value))

    def _is_index(self, value: Any) -> bool:
        if any(value in _arguments(reader, _INDEX_ARGUMENTS) for reader in value.readers):
            return True
        if value.returned or value in value.graph.new_states:
            return False
        readers = [reader for reader in value.readers if reader.makes and not _is_in(reader, "SHAPE_READERS")]
        steps = [_is_in(each, "BOUND_INDEX_STEPS") and self._indices.issuperset(each.makes) for each in readers]
        return bool(steps) and all(steps)


Formula = Callable[[_Walk, Any, list[Any], list[float]], float]


@functools.cache
def _formulas() -> dict[str, Formula]:
    """By op. Each takes the walk, the call, its operands and their bounds."""
    by_group: dict[str, Formula] = {
        "BOUND_SUMS": _sum,
        "BOUND_PRODUCTS": lambda walk, call, operands, bounds: math.prod(bounds),
        "BOUND_SQUARES": lambda walk, call, operands, bounds: bounds[0] ** 2,
        "BOUND_POWERS": lambda walk, call, operands, bounds: _power(bounds[0], bounds[1]),
        "BOUND_LEFT_SHIFTS": lambda walk, call, operands, bounds: bounds[0] * _power(2, bounds[1]),
        "BOUND_QUOTIENTS": lambda walk, call, operands, bounds: bounds[0] / (_smallest(walk.data(operands[1])) or 1),
        "BOUND_RIGHT_SHIFTS": _right_shift,
        "BOUND_REMAINDERS": lambda walk, call, operands, bounds: bounds[1],
        "BOUND_BIT_MASKS": _bit_mask,
        "BOUND_BIT_MIXES": lambda walk, call, operands, bounds: _all_bits(bounds),
        "BOUND_CLAMPS": lambda walk, call, operands, bounds: max(bounds[1:] if len(bounds) == 3 else bounds),
        "BOUND_TOTALS": lambda walk, call, operands, bounds: bounds[0] * _terms(call),
        "BOUND_REPEATED_PRODUCTS": lambda walk, call, operands, bounds: _power(bounds[0], _terms(call)),
        "BOUND_SUMS_OF_PRODUCTS": _sum_of_products,
        "BOUND_SCATTERED_SUMS": _scattered_sum,
    }
    return {op: formula for group, formula in by_group.items() for op in ops_in_group(group)}


def _sum(walk: _Walk, call: Any, operands: list[Any], bounds: list[float]) -> float:
    """A third operand is `alpha`, which scales one of the others."""
    return (bounds[0] + bounds[1]) * max([1, *bounds[2:]])


def _right_shift(walk: _Walk, call: Any, operands: list[Any], bounds: list[float]) -> float:
    return bounds[0] / _power(2, _smallest(walk.data(operands[1])))


def _bit_mask(walk: _Walk, call: Any, operands: list[Any], bounds: list[float]) -> float:
    masks = [bound for bound, data in zip(bounds, map(walk.data, operands), strict=True) if _is_not_negative(data)]
    return min(masks, default=_all_bits(bounds))


def _sum_of_products(walk: _Walk, call: Any, operands: list[Any], bounds: list[float]) -> float:
    lengths = [largest_size(each.shape[-1]) for each in operands if getattr(each, "shape", None)]
    return math.prod(max(bound, 1) for bound in bounds) * max(lengths, default=1)


def _scattered_sum(walk: _Walk, call: Any, operands: list[Any], bounds: list[float]) -> float:
    options = {p.name: call.written.get(p.name, p.default) for p in ops.parameters(call.target_name)}
    if options.get("accumulate") is False or options.get("reduce") in ("amax", "amin"):
        return max(bounds)
    terms = max(map(_longest, [operands[1], *_arguments(call, _INDEX_ARGUMENTS)]))
    return bounds[0] + math.prod(bounds[1:]) * terms


def _is_in(call: Any, group: str) -> bool:
    return call.target_name in ops_in_group(group)


def _arguments(call: Any, names: Collection[str]) -> list[Any]:
    """The values and the numbers that a call passes under these names."""
    given = [call.written[name] for name in names if name in call.written]
    items = [each for item in given for each in (item if isinstance(item, list | tuple) else [item])]
    found = [call.graph.values.get(each) if isinstance(each, torch.fx.Node) else each for each in items]
    return [each for each in found if each is not None and not isinstance(each, complex | str)]


def _operands(call: Any, tensors_only: bool = False) -> list[Any]:
    """What the result's values are made from, in the schema's order. Indices, sizes and dims are left out."""
    unread = [*_INDEX_ARGUMENTS, *["self"] * _is_in(call, "BOUND_WITHOUT_SELF")]
    names = [p.name for p in ops.parameters(call.target_name) if p.is_operand or p.name == "value"]
    found = _arguments(call, [name for name in names if name not in unread])
    return [each for each in found if not (tensors_only and isinstance(each, int | float))]


def _is_computed_float(operand: Any, constants: Container[Any]) -> bool:
    return getattr(operand, "dtype", None) in FLOAT_DTYPES and operand not in constants


def _table_rows(value: Any) -> float | None:
    """The rows of the smallest embedding that all of the value is looked up in."""
    pending, rows = [value], []
    while pending:
        ids = pending.pop()
        for reader in ids.readers:
            if _is_in(reader, "TABLE_LOOKUPS") and ids in _arguments(reader, _INDEX_ARGUMENTS):
                rows.append(largest_size(reader.reads[0].shape[0]))
            elif _is_in(reader, "MOVES") and _operands(reader) == [ids] and _count(reader.result) == _count(ids):
                pending += reader.makes
    return min(rows, default=None)


def _magnitude(data: Any) -> float:
    """The smallest int32 counts as the largest, so that both fit."""
    if torch.is_tensor(data):
        if not data.numel() or data.is_complex():
            return 0
        readable = data if data.dtype in (torch.int32, torch.int64, torch.float32) else data.double()
        return max(_magnitude(end.item()) for end in torch.aminmax(readable.detach()))
    return INT32_MAX if data == -(2**31) else _INT64_LIMIT if math.isnan(data) else min(abs(data), _INT64_LIMIT)


def _smallest(data: Any) -> float:
    return float(data.double().abs().min().nan_to_num(0)) if data is not None and data.numel() else 0


def _is_not_negative(data: Any) -> bool:
    return data is not None and bool((data >= 0).all())


def _all_bits(bounds: list[float]) -> float:
    return 2 ** int(max(bounds)).bit_length() - 1


def _power(base: float, exponent: float) -> float:
    return 1 if base <= 1 else _INT64_LIMIT if exponent * math.log2(base) >= 63 else base**exponent


def _dtype_limit(value: Any) -> float:
    if value.dtype not in INT_DTYPES:
        return _INT64_LIMIT
    unsigned, _, bits = value.dtype.partition("int")
    return 2 ** (int(bits) - (not unsigned)) - 1


def largest_size(size: Any) -> float:
    largest = 1 if size is UNKNOWN else max(abs(as_size(size).low), abs(as_size(size).high))
    return largest if largest <= INT32_MAX else ORDINARY_SIZE


def _count(value: Any) -> float:
    return math.prod(map(largest_size, value.shape))


def _longest(value: Any) -> float:
    return max(map(largest_size, value.shape), default=1)


def _terms(call: Any) -> float:
    """How many elements of the first operand go into each element of the result."""
    shape, dims = call.reads[0].shape, call.written.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(len(shape))
    return math.prod(largest_size(shape[dim]) for dim in dims) if shape else 1
