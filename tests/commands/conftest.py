import pytest

from tests.commands.support import ROOT


@pytest.fixture(autouse=True)
def _in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.fixture
def model_file(tmp_path):
    """A MODEL whose forward returns the given expression of `x`."""

    def write(expression, example="torch.linspace(-2, 2, 12).view(3, 4)"):
        path = tmp_path / "model.py"
        body = f"class M(torch.nn.Module):\n    def forward(self, x):\n        return {expression}\n"
        path.write_text(f"import torch\nprint('noise')\n{body}def build():\n    return M(), ({example},)\n")
        return f"{path}:build"

    return write
