import os
import sys

import pytest

os.environ["TQDM_DISABLE"] = "1"


@pytest.fixture(autouse=True, scope="session")
def _small_programs():
    if "torch" not in sys.modules:
        yield
        return

    from engine.authoring.export_cache import many_small_programs

    with many_small_programs():
        yield


@pytest.fixture
def rule_file(tmp_path):
    def write(text, name="mine.yaml"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write
