"""Reads and writes checks files. Loading one runs no code, and every later release must load format 1.

A file is an uncompressed zip archive. `checks.json` lists the calls, and each tensor is an entry of raw little-endian
bytes. The archive's checksums detect damage.
"""

from __future__ import annotations

import json
import math
import zipfile
from pathlib import Path
from typing import IO, Annotated, Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from engine.errors import EngineError, first_line
from engine.numerics.dtypes import dtype_name
from engine.numerics.statistics import as_rows
from engine.output_files import require_file
from engine.runtime.checks.expectations import Checks, ExpectedCall, ExpectedOutput

FORMAT = 1
_MANIFEST = "checks.json"
_DTYPES = {dtype_name(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _StoredTensor(_Strict):
    entry: str
    dtype: str
    shape: list[Annotated[int, Field(ge=0)]]


_Value = _StoredTensor | bool | int | float | str | None


class _Output(_Strict):
    value: _Value
    allowed: _StoredTensor | None
    min_snr_db: float | None


class _Call(_Strict):
    label: str
    method: str
    inputs: list[_Value]
    outputs: list[_Output]


class _Manifest(_Strict):
    precision: Literal["fp16", "fp32"]
    pte_sha256: str
    calls: list[_Call] = Field(min_length=1)


def write_checks(checks: Checks, file: IO[bytes]) -> None:
    with zipfile.ZipFile(file, "w") as archive:

        def stored(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            entry, flat = f"tensors/{len(archive.filelist)}", value.detach().resolve_conj().reshape(-1)
            data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
            archive.writestr(zipfile.ZipInfo(entry), data)  # A bare ZipInfo has a fixed date.
            return {"entry": entry, "dtype": dtype_name(value.dtype), "shape": list(value.shape)}

        calls = [
            {
                "label": call.label,
                "method": call.method,
                "inputs": [stored(value) for value in call.inputs],
                "outputs": [
                    {"value": stored(each.value), "allowed": stored(each.allowed), "min_snr_db": each.min_snr_db}
                    for each in call.outputs
                ],
            }
            for call in checks.calls
        ]
        manifest = {"format": FORMAT, "precision": checks.precision, "pte_sha256": checks.pte_sha256, "calls": calls}
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, indent=1))


def read_checks(path: Path) -> Checks:
    require_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            return _Reader(archive, path).checks()
    except EngineError:
        raise
    except ValidationError as error:
        problem = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
    except Exception as error:  # zipfile raises many kinds on a damaged archive.
        problem = first_line(error, 120)
    raise EngineError(f"{path} is damaged, or is not a file that `engine lower --checks` wrote ({problem})")


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, path: Path) -> None:
        self._archive, self._path, self._unread = archive, path, path.stat().st_size

    def checks(self) -> Checks:
        data = json.loads(self._read(_MANIFEST))
        if data["format"] != FORMAT:
            found = f"{data['format']!r:.20}"
            raise EngineError(f"{self._path} has format {found}, and this release reads {FORMAT}; upgrade coreml-rules")
        manifest = _Manifest.model_validate(data)
        calls = [
            ExpectedCall(call.label, call.method, [*map(self._value, call.inputs)], [*map(self._output, call.outputs)])
            for call in manifest.calls
        ]
        return Checks(manifest.precision, manifest.pte_sha256, calls)

    def _read(self, entry: str) -> bytes:
        """No more bytes are read in all than the file has, so a small file cannot use much memory."""
        info = self._archive.getinfo(entry)
        self._unread -= info.file_size
        if self._unread < 0 or info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{entry} is compressed, or is larger than the file")
        return self._archive.read(info)

    def _value(self, stored: _Value) -> Any:
        if not isinstance(stored, _StoredTensor):
            return stored
        data, dtype = self._read(stored.entry), _DTYPES[stored.dtype]
        if len(data) != math.prod(stored.shape) * dtype.itemsize:
            raise ValueError(f"{stored.entry} does not have the size of its shape")
        flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
        return flat.reshape(stored.shape)

    def _output(self, stored: _Output) -> ExpectedOutput:
        value, allowed = self._value(stored.value), self._value(stored.allowed)
        if allowed is not None and allowed.shape != (as_rows(torch.as_tensor(value)).numel(),):
            raise ValueError("an output and its allowed errors differ in size")
        return ExpectedOutput(value, allowed, stored.min_snr_db)
