"""Compares the Neural Engine rules with what Core ML's compute plan said on real devices.

    python -m tools.check_observations observations.jsonl

Each line is one op: {"mil_op", "dtype", "input_shapes", "params", "ane_supported", "via", "chip", "os"}. Those via
"compute_plan" are rebuilt in MIL, and judged for their own chip and OS or, without one, for the oldest chips. Where a
row leaves out the dtype or the shapes, it gets float16 and small ones.
"""

from __future__ import annotations

import argparse
import functools
import json
import math
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types

from engine.backend.coreml import internals
from engine.backend.coreml.facts import MilOp, MilProgram, mil_ops
from engine.backend.executorch.settings import Settings
from engine.language.rules.devices import Device
from engine.reports.neural_engine.op_support import judge_op

Input = Callable[..., Any]
# What each op needs besides its tensors.
ATTRIBUTES: dict[str, dict[str, Any]] = {
    "avg_pool": {"kernel_sizes": [2, 2], "pad_type": "valid"},
    "cast": {"dtype": "fp16"},
    "expand_dims": {"axes": [0]},
    "fill_like": {"value": np.float16(0)},
    "layer_norm": {"axes": [-1]},
    "pad": {"pad": [1, 1]},
    "reshape": {"shape": [-1]},
    "slice_by_index": {"begin": [0] * 4, "end": [1] * 4},
    "split": {"num_splits": 2, "axis": 1},
    "tile": {"reps": [2] * 4},
    "transpose": {"perm": [3, 2, 1, 0]},
}
TENSORS = ("x", "y", "a", "b", "query", "key", "value", "ref_tensor")


def filled(shape: list[int], dtype: Any = np.float16) -> Any:
    return np.broadcast_to(dtype(1), shape)


def conv(params: dict[str, Any], given: Input) -> Any:
    shape, described = [64, 64, 1, 1], params.get("weight", "")
    weight = filled(shape)
    if "lut_vector" in params:
        vector, entries = params["lut_vector"], params["lut_entries"]
        index_type = types.nptype_from_builtin(types.string_to_builtin(f"uint{int(math.log2(entries))}"))
        indices = np.zeros([64 // vector, 64, 1, 1], index_type)
        weight = mb.constexpr_lut_to_dense(indices=indices, lut=filled([1, 1, 1, 1, entries, vector]), vector_axis=0)
    elif "int4" in described:
        scales = filled([64, 1 if "per-output-channel" in described else 2, 1, 1])
        weight = mb.constexpr_blockwise_shift_scale(data=filled(shape, np.int8), scale=scales)
    return mb.conv(x=given([1, 64, *params.get("reported_ndchw", [4, 4])[-2:]]), weight=weight)


def rebuild(row: dict[str, Any], given: Input) -> Any:
    op, params, shapes = row["mil_op"], row["params"], row["input_shapes"]
    if op == "conv":
        return conv(params, given)
    if op == "linear":
        x, weight = shapes or ([1, params.get("k", 8)], [8, params.get("k", 8)])
        return mb.linear(x=given(x), weight=filled(weight))
    if op == "gather":
        return mb.gather(x=given([8, 8]), indices=given([4], params.get("index_dtype", "int32")))
    if op == "concat":
        return mb.concat(values=[given([4]), given([4])], axis=0)
    attributes = ATTRIBUTES.get(op, {})
    names = [name for name in mil_ops()[op] if name in TENSORS and name not in attributes]
    dtype = "bool" if op.startswith("logical") else None
    tensors = {name: given(shapes[n] if shapes else [1, 2, 4, 4], dtype) for n, name in enumerate(names)}
    condition = {"cond": given([1], "bool")} if op == "select" else {}
    return getattr(mb, op)(**tensors, **attributes, **condition)


def predict(row: dict[str, Any], settings: Settings, dtype: str) -> str:
    function, rulebook = internals.scratch_function(18), settings.book(18)

    def given(shape: list[int], own_dtype: str | None = None) -> Any:
        return internals.free_variable(function, types.string_to_builtin(own_dtype or dtype), shape)

    with internals.building(function):
        rebuild(row, given)
    return judge_op(rulebook, MilOp(MilProgram(rulebook.environment, function), function.operations[-1])).status


def compare(row: dict[str, Any], settings: Settings) -> str:
    seen = "eligible" if row["ane_supported"] else "not eligible"
    predicted = predict(row, settings, row["dtype"] or "fp16")
    if predicted in (seen, "no evidence"):
        return "agrees" if predicted == seen else predicted
    if row["dtype"] is None and not row["ane_supported"] and predict(row, settings, "int32") == seen:
        return "agrees only if its dtype was int32"
    return "contradicts"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("observations", type=Path)
    rows = map(json.loads, parser.parse_args().observations.read_text(encoding="utf-8").splitlines())
    settings_for = functools.cache(lambda device: Settings("ios18", device=device))
    outcomes: Counter[str] = Counter()
    for row in rows:
        if row["via"] == "compute_plan" and row["ane_supported"] is not None and "caveat" not in row["params"]:
            settings = settings_for(Device.named(row.get("chip"), row.get("os")))
            outcomes[outcome := compare(row, settings)] += 1
            if outcome != "agrees":
                print(outcome, row["mil_op"], row.get("chip"), row["params"], sep="\t")
    print(dict(outcomes))
    return int(outcomes["contradicts"] > 0)


if __name__ == "__main__":
    sys.exit(main())
