"""Random arguments for an op, by its schema's types and by the usual meaning of its parameters' names."""

from __future__ import annotations

import ast
import itertools
import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from engine import torch_internals
from engine.authoring.fuzz.programs import Ref, SmallProgram
from engine.backend.coreml import facts as mil
from engine.graph import ops
from engine.language.expressions.vocabulary import DTYPES
from engine.numerics.dtypes import FLOAT16_MAX
from engine.numerics.notation import Input, random_tensor

_DIM = re.compile(r"dims?\d?|dimension|ax[ie]s|perm|\w+_dim")
# An integer of any other name stays positive, since torch's kernels may divide by it.
_ANY_SIGN = re.compile(r"pad|start|end|index|shifts|offset|diagonal|other|self|value|min|max|exponent|alpha|beta|[ab]")
_FROM_ZERO = re.compile(r"\w*padding\w*|\w+_mode|storage_offset|correction|normalization|length")
_INDICES, _MASKS = re.compile(r"index|indices"), re.compile(r"mask|cond|condition")
_FLOATS = (0.0, 1.0, -1.0, 0.5, 2.0, -2.5, 3.0, 1.7, 1e-5, 1e-12, 0.1, 300.0, math.inf, -math.inf, -3.4028234e38)
_TEXTS = ("floor", "trunc", "tanh", "none", "ortho", "forward", "backward", "sum", "constant", "reflect", "replicate")
_FORMATS = ("contiguous_format", "channels_last", "preserve_format")
COMMON_DTYPES = ("float32", "float32", "int64", "int32", "bool", "float16")
_NEVER_VARIED = (
    "device",
    "layout",
    "pin_memory",
    "generator",
    "non_blocking",
    "implicit",
    "sparse",
    "half_to_float",
    "dropout_p",
)
# With any other scale, one of torch's kernels for attention turns the causal mask into NaN.
_POSITIVE = ("eps", "scale")
_ANY_SIZE = re.compile(r"\w*value|min|max|s")


@dataclass(frozen=True)
class Slot:
    name: str
    # "tensor", "scalar", "int", "float", "bool", "str", "dtype", "format", or "other".
    kind: str
    is_list: bool = False
    optional: bool = False
    required: bool = False
    default: Any = None


def slots_of(op: str) -> list[Slot]:
    if op.startswith("mil."):
        declared = mil.mil_ops()[op.removeprefix("mil.")]
        return [_mil_slot(name, spec) for name, spec in declared.items() if not name.startswith("_")]
    kinds = {"Tensor": "tensor", "ScalarType": "dtype", "MemoryFormat": "format", "number": "scalar"}
    kinds |= {"bool": "bool", "str": "str", "nt": "int", "loat": "float"}
    slots = []
    arguments = torch_internals.schema(ops.overload_named(op)).arguments
    for parameter, argument in zip(ops.parameters(op), arguments, strict=True):
        written = str(argument.real_type)
        kind = next((kind for word, kind in kinds.items() if word in written.replace("Optional", "")), "other")
        kind = "other" if parameter.name in _NEVER_VARIED else kind
        optional = written.startswith("Optional")
        slots.append(Slot(parameter.name, kind, "List" in written, optional, parameter.required, parameter.default))
    return slots


def _mil_slot(name: str, spec: Any) -> Slot:
    """MIL declares an attribute as a constant tensor, so its dtypes tell what it is."""
    names = {getattr(dtype, "__name__", "") for dtype in getattr(spec, "type_domain", None) or ()}
    is_tuple = type(spec).__name__ == "TupleInputType"
    kind = "tensor"
    if spec.const and not is_tuple and len(names) == 1:
        kind = {"bool": "bool", "str": "str"}.get(names.pop(), "int")
    is_list = is_tuple or (kind == "int" and name.endswith(("s", "perm", "pad")) and name not in ("axis", "groups"))
    return Slot(name, kind, is_list, required=not spec.optional)


class ArgumentSource:
    def __init__(self, rng: random.Random, conditions: Sequence[str]) -> None:
        """The numbers and words in a rule's `conditions` are where its behaviour changes, so they are drawn often."""
        self.rng = rng
        # Whether the rule is about infinities or float32's limit, as a rule for masks is.
        self.is_about_masks = any(re.search(r"\binf\b|e38", text) for text in conditions)
        self._is_about_complex = any("COMPLEX" in text for text in conditions)
        trees = (ast.parse(f"({text})", mode="eval") for text in conditions)
        literals = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        self.integers = sorted({n + step for n in literals if type(n) is int and 0 < n < 20_000 for step in (-1, 0, 1)})
        near = {n * factor for n in literals if type(n) is float for factor in (0.5, 1, 2, -1)}
        self._floats = sorted(n for n in near if abs(n) <= torch.finfo(torch.float32).max)
        words = sorted({text for text in literals if isinstance(text, str)})
        self.dtypes = [*COMMON_DTYPES, *(word for word in words if word in DTYPES and hasattr(torch, word))]
        self.dtypes += ["complex64"] * self._is_about_complex
        self._texts = [*_TEXTS, *(word for word in words if word not in DTYPES and "." not in word)]

    def tensor(self, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        return random_tensor(shape, dtype, torch.Generator().manual_seed(self.rng.getrandbits(31)))

    def shape(self) -> list[int]:
        return [self.rng.choice((2, 3, 4, 5)) for _ in range(self.rng.choice((1, 2, 2, 3, 3, 4)))]

    def number(self, kind: str = "scalar", name: str = "") -> Any:
        """For a parameter of this name. Only a fill, a bound or a rule about masks gets one beyond float16's range."""
        if name == "correction":
            return self.rng.choice((0, 1))  # A larger one may leave no degree of freedom.
        numbers = (self._any_number(kind) for _ in itertools.count())
        any_size = _ANY_SIZE.fullmatch(name) or (self.is_about_masks and name in ("", "other"))
        return next(n for n in numbers if (any_size or abs(n) <= FLOAT16_MAX) and (name not in _POSITIVE or n > 0))

    def _any_number(self, kind: str) -> Any:
        rng = self.rng
        if kind != "float" and self._is_about_complex and rng.random() < 0.3:
            return rng.choice([1j, 2 - 0.5j])
        if kind == "scalar" and rng.random() < 0.3:
            return rng.choice([0, 1, 2, -1, 3, -3, True])
        return rng.choice(self._floats) if self._floats and rng.random() < 0.4 else rng.choice(_FLOATS)

    def fresh(self, program: SmallProgram, slot: Slot, like: torch.Tensor) -> tuple[SmallProgram, Any]:
        """A value for a parameter of an op whose first operand is `like`. A tensor becomes an input of the program."""
        if slot.kind != "tensor":
            return program, self.literal(slot, None, list(like.shape))
        refs = []
        for _ in range(self.rng.choice((1, 2)) if slot.is_list else 1):
            program, ref = program.with_input(Input(self._operand(slot, like), "input", {}))
            refs.append(ref)
        return program, refs if slot.is_list else refs[0]

    def _operand(self, slot: Slot, like: torch.Tensor) -> torch.Tensor:
        shape = list(like.shape)
        if _INDICES.fullmatch(slot.name):
            return self.tensor(self.rng.choice([shape, [2]]), torch.int64) % 2
        return self.tensor(shape, torch.bool if _MASKS.fullmatch(slot.name) else like.dtype)

    def literal(self, slot: Slot, old: Any, shape: list[int]) -> Any:
        """Another value for a parameter that is no tensor. `shape` is that of the op's first operand."""
        rng = self.rng
        if slot.optional and old is not None and rng.random() < 0.2:
            return None
        if slot.is_list or isinstance(old, list):
            return self._list(slot, old if isinstance(old, list) else None, shape)
        if slot.kind == "int" or (slot.kind == "tensor" and type(old) is int and rng.random() < 0.5):
            return self._integer(slot.name, old, shape)
        choices: dict[str, Any] = {"str": self._texts, "dtype": self.dtypes, "format": _FORMATS}
        choices |= {"bool": [not old], "other": [old]}
        return rng.choice(choices[slot.kind]) if slot.kind in choices else self.number(slot.kind, slot.name)

    def _list(self, slot: Slot, old: list[Any] | None, shape: list[int]) -> list[Any]:
        rng, item = self.rng, Slot(slot.name, slot.kind)
        if _DIM.fullmatch(slot.name) and (not old or rng.random() < 0.6):
            count = len(old) if old and rng.random() < 0.5 else rng.randint(0 if rng.random() < 0.1 else 1, 3)
            dims = rng.sample(range(len(shape)), min(count, len(shape)))
            return [dim - len(shape) * rng.randrange(2) for dim in dims]
        if not old:
            sizes = slot.name in ("size", "shape", "normalized_shape") and rng.random() < 0.7
            count = rng.randint(1, 2)
            return shape[rng.randrange(2) :] if sizes else [self.literal(item, None, shape) for _ in range(count)]
        position, choice = rng.randrange(len(old)), rng.random()
        if choice < 0.1:
            return old[:position] + old[position + 1 :]
        if choice < 0.2:
            return [*old[:position], old[position], *old[position:]]
        if isinstance(old[position], Ref) or old[position] is None:
            return rng.sample(old, len(old))
        new = self.literal(item, old[position], shape)
        return [new] * len(old) if choice < 0.35 else [*old[:position], new, *old[position + 1 :]]

    def _integer(self, name: str, old: Any, shape: list[int]) -> int:
        rng, rank = self.rng, max(len(shape), 1)
        if _DIM.fullmatch(name):
            if type(old) is int and rng.random() < 0.4:
                return old - rank if old >= 0 else old + rank
            return rng.randrange(-rank, rank)
        lowest = -4 if _ANY_SIGN.fullmatch(name) else 0 if _FROM_ZERO.fullmatch(name) else 1
        near = [old - 1, old + 1, 2 * old] if type(old) is int and abs(old) < 1 << 20 else []
        choices = [*range(lowest, 5), *near, *near, *rng.sample(self.integers, min(len(self.integers), 1))]
        return rng.choice([number for number in choices if number >= lowest])
