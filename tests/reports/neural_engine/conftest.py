import pytest

from tests.cli.support import run

# Line 10 has an op that only early chips lack, and line 11 one that all lack.
MODEL = """import torch
class M(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = torch.nn.ModuleList(torch.nn.Conv2d(64, 64, 3, padding=1) for _ in range(3))
        self.register_buffer("index", torch.arange(12) * 5 % 64)
    def forward(self, x):
        x = self.convs[0](x)
        x = self.convs[1](x).relu()
        x = self.convs[2](x.sin())
        x = x.cumsum(3)
        return x[:, self.index]
def build():
    torch.manual_seed(0)  # Some weights call for a scaled sum, which adds ops.
    return M().eval(), (torch.ones(1, 64, 96, 96),)
"""


@pytest.fixture(scope="session")
def lowered(tmp_path_factory):
    """A folder with model.py, and the model.pte and plan.json that were made of it."""
    folder = tmp_path_factory.mktemp("lowered")
    (folder / "model.py").write_text(MODEL)
    outputs = "-o", folder / "model.pte", "--plan", folder / "plan.json"
    run("lower", f"{folder}/model.py:build", "--rules", "ios18", "--no-trial", *outputs)
    return folder
