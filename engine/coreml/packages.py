"""Reads Core ML models back from what ships: a delegate's bytes, a .pte or an .mlpackage."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import coremltools as ct
from executorch.backends.apple.coreml import executorchcoreml

from engine.coreml import internals
from engine.coreml.specs import compute_units_of
from engine.errors import EngineError, first_line
from engine.rules.versions import TARGETS

BACKEND = "CoreMLBackend"
# A delegate that shares its model with other methods holds this mark and a key in place of the model.
_SHARED_MARK = b"CMJR"


@dataclass
class SavedFunction:
    """One function of a Core ML model, as MIL."""

    name: str
    function: Any
    ios: int
    inputs: list[str]
    outputs: list[str]
    weight_file: set[str]
    flexibility: str
    # For the name of a value, the debug handles of the nodes that it came from.
    handles: dict[str, list[int]] = field(default_factory=dict)
    # By input: the only shapes that it takes, if they are enumerated, and the one at which the model is loaded.
    enumerated: dict[str, list[list[int]]] = field(default_factory=dict)
    default_shapes: dict[str, list[int]] = field(default_factory=dict)
    # A package does not say; the app chooses when it loads one.
    compute_units: str | None = None


def read_package(path: Path) -> dict[str, SavedFunction]:
    model = ct.models.MLModel(str(path), skip_model_load=True)
    spec = model.get_spec()
    if spec.WhichOneof("Type") != "mlProgram":
        raise EngineError(f"{path} holds a {spec.WhichOneof('Type')}, and only ML programs can be read")
    program = internals.load_mil(spec, spec.specificationVersion, model.weights_dir)
    ios = max(target for target in TARGETS if internals.opset(target) <= spec.specificationVersion)
    descriptions = {function.name: function for function in spec.description.functions}
    found = {}
    for name, function in program.functions.items():
        described, saved = descriptions.get(name, spec.description), spec.mlProgram.functions[name]
        operations = saved.block_specializations[saved.opset].operations
        stored = {
            op.outputs[0].name
            for op in operations
            if op.type == "const" and op.attributes["val"].HasField("blobFileValue")
        }
        kinds = {given.type.multiArrayType.WhichOneof("ShapeFlexibility") for given in described.input}
        flexibility = "range" if "shapeRange" in kinds else "enumerated" if "enumeratedShapes" in kinds else "fixed"
        inputs, outputs = ([value.name for value in values] for values in (described.input, described.output))
        found[name] = SavedFunction(name, function, ios, inputs, outputs, stored, flexibility)
        for given in described.input:
            array = given.type.multiArrayType
            found[name].default_shapes[given.name] = list(array.shape)
            if array.enumeratedShapes.shapes:
                found[name].enumerated[given.name] = [list(each.shape) for each in array.enumeratedShapes.shapes]
    return found


def read_delegate(data: bytes, shared: Callable[[str], bytes]) -> SavedFunction:
    name = "main"
    if data.startswith(_SHARED_MARK):
        reference = json.loads(data.removeprefix(_SHARED_MARK))
        data, name = shared(reference["key"]), reference["functionName"]
    with tempfile.TemporaryDirectory() as folder:
        executorchcoreml.unflatten_directory_contents(data, folder)
        package = next(Path(folder).rglob("*.mlpackage"), None)
        if package is None:
            raise EngineError("the delegate holds no .mlpackage; a compiled model cannot be read back")
        saved = read_package(package)[name]
        for debug_file in Path(folder).rglob("debug_info.json"):
            symbols = json.loads(debug_file.read_text())["debugSymbolToHandles"]
            saved.handles = {symbol.rpartition(":")[0]: handles for symbol, handles in symbols.items()}
    return saved


def shared_data(store: Any) -> Callable[[str], bytes]:
    return lambda key: bytes(store.buffers[store.pte_data[key].buffer_index])


def read_lowered(module: Any) -> SavedFunction:
    saved = read_delegate(module.processed_bytes, shared_data(module.named_data_store_output))
    return replace(saved, compute_units=compute_units_of(module.compile_specs))


def coreml_delegates(program: Any) -> Iterator[Any]:
    """The lowered modules of an edge program, in the order in which it calls them."""
    for node in program.graph.nodes:
        module = getattr(program.graph_module, node.target) if node.op == "get_attr" else None
        if getattr(module, "backend_id", None) == BACKEND:
            yield module


def read_file(path: Path) -> dict[str, list[SavedFunction]]:
    """The Core ML functions of each method of a .pte, or of an .mlpackage."""
    if not path.exists():
        raise EngineError(f"{path}: no such file")
    try:
        if path.suffix == ".mlpackage":
            return {name: [function] for name, function in read_package(path).items()}
        pte = internals.deserialize_pte_binary(path.read_bytes())
        shared, inline = shared_data(pte.named_data), pte.program.backend_delegate_data
        return {
            plan.name: [
                replace(
                    read_delegate(bytes(inline[d.processed.index].data), shared),
                    compute_units=compute_units_of(d.compile_specs),
                )
                for d in plan.delegates
                if d.id == BACKEND
            ]
            for plan in pte.program.execution_plan
        }
    except EngineError:
        raise
    except Exception as error:
        raise EngineError(f"{path} is not a readable {path.suffix} file ({first_line(error, 120)})") from None
