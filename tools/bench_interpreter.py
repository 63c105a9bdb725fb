"""Times the MIL interpreter against eager on ResNet-18, and measures how much freeing dead values saves."""

import argparse
import statistics
import tempfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import coremltools as ct
import torch
import torchvision
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import Function, Operation

from engine.numerics.interpreter.execution import Interpreter


class MemoryMeter:
    """An observer that counts the bytes of op results which are still referenced. Weights are not among them."""

    def __init__(self) -> None:
        self.peak_bytes = 0
        self.total_bytes = 0
        self._results: list[weakref.ref[torch.Tensor]] = []

    def __call__(self, op: Operation, results: list[torch.Tensor]) -> None:
        self._results += [weakref.ref(result) for result in results]
        self.total_bytes += sum(result.nbytes for result in results)
        alive = {id(result): result.nbytes for reference in self._results if (result := reference()) is not None}
        self.peak_bytes = max(self.peak_bytes, sum(alive.values()))


def convert_and_read_back(model: torch.nn.Module, image: torch.Tensor) -> Function:
    converted = ct.convert(
        torch.export.export(model, (image,)).run_decompositions({}),
        minimum_deployment_target=ct.target.iOS18,
        compute_precision=ct.precision.FLOAT16,
        skip_model_load=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        package = str(Path(folder) / "model.mlpackage")
        converted.save(package)
        saved = ct.models.MLModel(package, skip_model_load=True)
        spec = saved.get_spec()
        return load(spec, spec.specificationVersion, saved.weights_dir).functions["main"]


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)

    model = torchvision.models.resnet18().eval()
    image = torch.randn(1, 3, 224, 224)
    function = convert_and_read_back(model, image)
    interpreter = Interpreter(function)
    inputs = dict.fromkeys(function.inputs, image)

    meter = MemoryMeter()
    with torch.no_grad():
        expected, (actual,) = model(image), interpreter.run(inputs, meter)  # Warms both up, too.
        # Alternating the two exposes both to the same background load.
        times = [(seconds(lambda: model(image)), seconds(lambda: interpreter.run(inputs))) for _ in range(options.runs)]
    eager, interpreted = (statistics.median(column) for column in zip(*times, strict=True))

    print(f"ResNet-18, 224x224, fp16, iOS 18; threads: {options.threads}; median of {options.runs} runs")
    print(f"eager        {eager * 1e3:7.1f} ms")
    print(f"interpreter  {interpreted * 1e3:7.1f} ms ({interpreted / eager:.2f} times eager)")
    print(f"live values  {meter.peak_bytes / 1e6:7.1f} MB at the peak, of {meter.total_bytes / 1e6:.1f} MB computed")
    print(f"error        {(actual - expected).abs().max() / expected.abs().max():.1e} of the largest output")


if __name__ == "__main__":
    main()
