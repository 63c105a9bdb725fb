import gc
import itertools
import os
import sys

import pytest

os.environ["TQDM_DISABLE"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's idle threads would spin, on cores that other tests need.
_TESTS_RUN = itertools.count()


@pytest.fixture(autouse=True, scope="session")
def _small_programs():
    if "torch" not in sys.modules:
        yield
        return

    from engine.authoring.export_cache import many_small_programs

    with many_small_programs():
        yield


@pytest.fixture(autouse=True)
def _old_graphs_freed():
    """Each graph module is a subclass of Module, and every trace takes longer the more of those are alive."""
    if next(_TESTS_RUN) % 40 == 39 and "torch" in sys.modules:
        sys.modules["torch"]._subclasses.FakeTensorMode.cache_clear()
        gc.collect()


@pytest.fixture
def rule_file(tmp_path):
    def write(text, name="mine.yaml"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write
