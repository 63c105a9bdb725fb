"""Saves the Core ML models of a .pte as packages that Xcode opens."""

from __future__ import annotations

import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import coremltools as ct

from engine.backend.coreml.packages import shared_data, unpack_delegate
from engine.backend.coreml.pte_files import PteFile, reporting_damage
from engine.errors import EngineError

_LONGEST_NAME = 100


@dataclass(frozen=True)
class ExtractedModel:
    method: str
    # Its position among the method's Core ML delegates, as in the plan.
    delegate: int
    path: Path


def extract_models(file: PteFile, folder: Path) -> list[ExtractedModel]:
    """Writes METHOD_N.mlpackage for each delegate. Nothing in `folder` changes unless all of them can be read."""
    delegates = [(method, *each) for method in file.plans for each in enumerate(file.coreml_delegates(method))]
    if not delegates:
        raise EngineError(f"{file.name} has no Core ML delegate")
    try:
        with tempfile.TemporaryDirectory(
            dir=folder if folder.is_dir() else folder.parent, prefix=".engine-"
        ) as scratch:
            staged: dict[ExtractedModel, Path] = {}
            for method, number, delegate in delegates:
                model = _unpacked(file, delegate, Path(tempfile.mkdtemp(dir=scratch)))
                name = _free_name(method, f"_{number}{model.suffix}", {each.path.name.lower() for each in staged})
                if (folder / name).exists() and not (folder / name).is_dir():
                    raise EngineError(f"cannot write {folder / name}: it is a file, and a package is a folder")
                staged[ExtractedModel(method, number, folder / name)] = model
            folder.mkdir(exist_ok=True)
            for extracted, model in staged.items():
                if extracted.path.exists():
                    shutil.copymode(extracted.path, model)
                    extracted.path.rename(model.with_name("replaced"))
                model.rename(extracted.path)
    except OSError as error:
        raise EngineError(f"cannot write {folder}: {error.strerror}") from None
    return list(staged)


def _free_name(method: str, ending: str, taken: set[str]) -> str:
    """A method's name may hold any character, and a Mac's file system ignores case."""
    stem = re.sub(r"[^\w-]", "_", method, flags=re.ASCII)[:_LONGEST_NAME]
    while (stem + ending).lower() in taken:
        stem += "_"
    return stem + ending


def _unpacked(file: PteFile, delegate: Any, folder: Path) -> Path:
    with reporting_damage(file.name):
        function = unpack_delegate(file.payload(delegate), shared_data(file.parsed.named_data), folder)
        model = next(folder.rglob("*.mlpackage"), None) or next(folder.rglob("*.mlmodelc"), None)
        if model is None:
            raise ValueError("a delegate holds no Core ML model")
        for spec_file in model.glob("Data/com.apple.CoreML/*.mlmodel"):
            _keep_only(function, spec_file)
    return model


def _keep_only(function: str, spec_file: Path) -> None:
    """Methods that share weights are functions of one model, and Core ML's tools look at its default function."""
    spec = ct.proto.Model_pb2.Model.FromString(spec_file.read_bytes())
    if described := spec.description.functions:
        (kept,) = (each for each in described if each.name == function)
        for other in [each for each in described if each.name != kept.name]:
            del spec.mlProgram.functions[other.name]
            described.remove(other)
        spec.description.defaultFunctionName = function
        spec_file.write_bytes(spec.SerializeToString())
