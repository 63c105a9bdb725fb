"""The C++ `Module` examples of docs/apps.md, compiled against the wheel's headers and run with the simulator."""

import ctypes
import re
import subprocess

import pytest
import torch

from engine.runtime.execution.simulator import library
from tests.cli.support import ROOT
from tests.models import values
from tests.runtime.support import pte

CALLERS = """
#include <algorithm>
static int copied(std::vector<float> all, float* out) { return std::copy(all.begin(), all.end(), out) - out; }
extern "C" int call_classify(char* path, float* pixels, float* out) { return copied(classify(path, pixels), out); }
extern "C" int call_decoder(char* path, float* out) { return copied(logits_after(path, {5, 6, 7}, 8), out); }
"""


class Remembering(torch.nn.Module):
    """Its result depends on every token so far."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, tokens, positions):
        return self.seen.index_copy_(0, positions, tokens[0].float()) * 2


@pytest.mark.slow
@pytest.mark.usefixtures("simulator")
def test_the_module_examples_compile_and_give_torchs_results(tmp_path):
    blocks = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/apps.md").read_text(), re.DOTALL)
    (source := tmp_path / "examples.cpp").write_text(
        "".join(each for each in blocks if "Module module(" in each) + CALLERS
    )
    subprocess.run(["c++", source, *library.compiler_arguments(), "-o", tmp_path / "examples.so"], check=True)
    examples, out = ctypes.CDLL(str(tmp_path / "examples.so")), torch.zeros(4)

    def call(function, file, *tensors):
        (tmp_path / "model.pte").write_bytes(file)
        return out[: function(bytes(tmp_path / "model.pte"), *(ctypes.c_void_p(t.data_ptr()) for t in (*tensors, out)))]

    model, pixels = torch.nn.AdaptiveMaxPool2d(1), values(1, 3, 224, 224) * torch.tensor([1, 2, 3]).view(3, 1, 1)
    got = call(examples.call_classify, pte(torch.export.export(model, (pixels,))), pixels)
    torch.testing.assert_close(got, model(pixels).flatten(), atol=0, rtol=2e-3)
    calls = {
        "prefill": (torch.ones(1, 3).long(), torch.arange(3)),
        "decode": (torch.ones(1, 1).long(), torch.arange(1)),
    }
    file = pte({name: torch.export.export(Remembering(), given) for name, given in calls.items()})
    assert call(examples.call_decoder, file).tolist() == [10, 12, 14, 16]
