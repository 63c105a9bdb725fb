"""Writes the models whose Xcode performance reports would settle the gather question (docs/gather.md).

python examples/gather_packages.py FOLDER
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from coremltools.optimize.torch.quantization import LinearQuantizerConfig
from executorch.backends.apple.coreml import executorchcoreml
from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer
from executorch.exir import to_edge_transform_and_lower
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from engine import RulesPartitioner
from engine.backend.coreml.packages import coreml_delegates, read_package

# Name: entries, pack, fix.
VARIANTS = {
    "9": (9, "ios18", False),
    "10": (10, "ios18", False),
    "10-ios17": (10, "ios17", False),
    "10-fixed": (10, "ios18", True),
}


class PickColumns(torch.nn.Module):
    index: torch.Tensor

    def __init__(self, entries: int) -> None:
        super().__init__()
        # The indices are unevenly spaced, so that the fix makes gathers and not a slice.
        self.register_buffer("index", torch.arange(entries) ** 2, persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, :, self.index]


def export(entries: int = 10, quantized: bool = False) -> torch.export.ExportedProgram:
    torch.manual_seed(0)
    inputs = (torch.randn(1, 80, 200),)
    program = torch.export.export(PickColumns(entries), inputs)
    if not quantized:
        return program
    eight_bits = {"quantization_scheme": "affine", "activation_dtype": torch.quint8, "weight_dtype": torch.qint8}
    observed = prepare_pt2e(
        program.module(), CoreMLQuantizer(LinearQuantizerConfig.from_dict({"global_config": eight_bits}))
    )
    observed(*inputs)
    return torch.export.export(convert_pt2e(observed), inputs)


def write_package(program: torch.export.ExportedProgram, pack: str, fix: bool, path: Path) -> None:
    edge = to_edge_transform_and_lower(program, partitioner=[RulesPartitioner(rules=pack, fix=fix)])
    (delegate,) = coreml_delegates(edge.exported_program())
    with tempfile.TemporaryDirectory() as folder:
        executorchcoreml.unflatten_directory_contents(delegate.processed_bytes, folder)
        shutil.copytree(next(Path(folder).rglob("*.mlpackage")), path, dirs_exist_ok=True)


def index_storage(path: Path) -> list[str]:
    saved = read_package(path)["main"]
    indices = [op.indices for op in saved.function.operations if op.op_type == "gather"]
    return [
        f"{index.shape[0]} {'in the weight file' if index.name in saved.weight_file else 'inline'}" for index in indices
    ]


def write_variants(folder: Path, quantized: bool) -> None:
    programs = {entries: export(entries, quantized) for entries in (9, 10)}
    for name, (entries, pack, fix) in VARIANTS.items():
        path = folder / f"gather-{name}{'-quantized' * quantized}.mlpackage"
        write_package(programs[entries], pack, fix, path)
        print(f"{path.name}: {', '.join(index_storage(path))}")


def main(folder: Path) -> None:
    write_variants(folder, quantized=False)
    write_variants(folder, quantized=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
