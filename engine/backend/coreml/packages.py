"""Reads saved Core ML models back as MIL, from a delegate's bytes, a .pte or an .mlpackage."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import coremltools as ct

from engine.backend.coreml import internals
from engine.backend.coreml.archive import unpack
from engine.backend.coreml.pte_files import BACKEND, PteFile, read_pte, reporting_damage
from engine.backend.coreml.specs import compute_units_of
from engine.errors import EngineError
from engine.language.rules.versions import TARGETS

# A delegate that shares its model with other methods holds this prefix and a JSON reference to the model.
_REFERENCE_PREFIX = b"CMJR"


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
    # For an input with enumerated shapes, those shapes.
    enumerated: dict[str, list[list[int]]] = field(default_factory=dict)
    # For an input with a range of shapes, the least and the greatest size of each dim. -1 means that there is no limit.
    ranges: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    # For each input, the shape at which Core ML loads the model.
    default_shapes: dict[str, list[int]] = field(default_factory=dict)
    # For each input, its shape in the export's example. A file does not hold these.
    example_shapes: dict[str, list[int]] = field(default_factory=dict)
    # None for an .mlpackage, whose compute units the app chooses when it loads it.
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
            if sizes := array.shapeRange.sizeRanges:
                found[name].ranges[given.name] = [(size.lowerBound, size.upperBound) for size in sizes]
    return found


def unpack_delegate(data: bytes, shared: Callable[[str], bytes], folder: Path) -> str:
    """Writes the delegate's files into `folder`, and returns the name of the model's function that it calls.

    `shared` looks a key up in the program's named data, where a model that several methods use is stored.
    """
    function = "main"
    if data.startswith(_REFERENCE_PREFIX):
        reference = json.loads(data.removeprefix(_REFERENCE_PREFIX))
        data, function = shared(reference["key"]), reference["functionName"]
    unpack(data, folder)
    return function


def read_delegate(data: bytes, shared: Callable[[str], bytes]) -> SavedFunction:
    with tempfile.TemporaryDirectory() as folder:
        name = unpack_delegate(data, shared, Path(folder))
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


def read_from_pte(file: PteFile, delegate: Any) -> SavedFunction:
    with reporting_damage(file.name):
        saved = read_delegate(file.payload(delegate), shared_data(file.parsed.named_data))
        return replace(saved, compute_units=compute_units_of(delegate.compile_specs))


def read_file(path: Path) -> dict[str, list[SavedFunction]]:
    """The Core ML functions of each method of a .pte, or of an .mlpackage."""
    if not path.exists():
        raise EngineError(f"{path}: no such file")
    if path.suffix == ".mlpackage":
        with reporting_damage(str(path), path.suffix):
            return {name: [function] for name, function in read_package(path).items()}
    file = read_pte(path)
    return {method: [read_from_pte(file, each) for each in file.coreml_delegates(method)] for method in file.plans}
