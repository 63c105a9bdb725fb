"""`engine run` and `engine extract` on a finished file, and what a damaged one does."""

import random
import stat

import numpy as np
import pytest
import torch

import engine
from engine.backend.coreml.archive import unpack
from engine.backend.coreml.packages import read_file
from tests.cli.support import run, run_json
from tests.models import values
from tests.runtime import support


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "m.pte").write_bytes(data)
        return tmp_path / "m.pte"

    return save


def test_run_calls_methods_in_order(simulator, saved):
    path = saved(support.two_counters())
    result = run_json("run", path, "--method", "up", "--method", "../down", "--method", "up")
    assert [call["outputs"][0]["first"][0] for call in result["calls"]] == [2, -2, 4]
    assert "up(float32 [32])\n  output 0: float32 [32]  2, 2" in run("run", path).stdout
    assert "the methods are" in run("run", path, "--method", "forward", status=2).stderr
    assert run_json("run", saved(support.enumerated()))["calls"][0]["outputs"][0]["shape"] == [1, 4]


def test_run_reads_inputs_and_replaces_its_output_with_the_same_permissions(simulator, saved, tmp_path):
    path, given, output = saved(support.ranged()), tmp_path / "x.npy", tmp_path / "y.npz"
    np.save(given, values(4, 7).numpy())
    output.touch(0o600)
    run("run", path, "--input", given, "-o", output)
    np.testing.assert_allclose(np.load(output)["forward.0"], values(4, 7).sin(), atol=3e-3)
    assert stat.S_IMODE(output.stat().st_mode) == 0o600
    assert "cannot write" in run("run", path, "--input", given, "-o", path, status=2).stderr
    for array, status, words in [
        (np.ones((2, 7), np.float32), 1, "a size of 4 to 8 in dim 0"),
        (np.ones((4, 7)), 2, "must be float32, not float64"),
        (np.array([{}]), 2, "is not an .npy file of numbers"),
    ]:
        np.save(given, array)
        assert words in run("run", path, "--input", given, status=status).stderr


def test_run_reports_a_damaged_delegate_as_bad_input(simulator, saved):
    path = saved(support.ranged().replace(b'"sedon"', b'"sedom"'))
    assert "not a readable .pte file (ValueError: its index of files is damaged)" in run("run", path, status=2).stderr


def test_extract_writes_a_package_for_each_delegate(saved, tmp_path):
    path, folder = saved(support.two_counters()), tmp_path / "packages"
    packages = run_json("extract", path, "-o", folder)["packages"]
    assert sorted(each.name for each in folder.iterdir()) == ["___down_0.mlpackage", "up_0.mlpackage"]
    for package in packages:
        ((function,),) = read_file(folder / package["path"]).values()
        assert ("sub" in [op.op_type for op in function.function.operations]) == (package["method"] == "../down")
    (folder / "up_0.mlpackage").chmod(0o700)
    (folder / "notes.txt").write_text("mine")
    assert len(engine.extract(path, folder)) == 2 and len(list(folder.iterdir())) == 3
    assert stat.S_IMODE((folder / "up_0.mlpackage").stat().st_mode) == 0o700
    assert "cannot write" in run("extract", path, "-o", folder / "notes.txt", status=2).stderr
    assert "not a readable .pte" in run("extract", folder / "notes.txt", "-o", tmp_path / "new", status=2).stderr
    assert not (tmp_path / "new").exists()


def test_a_damaged_byte_gives_an_error_or_a_result_and_never_a_crash():
    file, refused = support.ranged(), 0
    for position in random.Random(0).sample(range(len(file)), 150):
        damaged = file[:position] + bytes([file[position] ^ 0xFF]) + file[position + 1 :]
        try:
            engine.interpret(damaged)("forward", torch.ones(4, 4))
        except engine.EngineError:
            refused += 1
    assert refused > 75
    with pytest.raises(engine.EngineError, match=r"not a readable \.pte"):
        engine.interpret(file[:-100])


@pytest.mark.parametrize(("name", "child", "size"), [("../up", 0, 1), ("loop", 1, 1), ("large", 0, 10**6)])
def test_a_delegates_index_cannot_leave_its_folder_or_its_data(tmp_path, name, child, size):
    index = (
        f'{{"nodes":[{{"name":"{name}","kind":0,"dataRegion":{{"offset":0,"size":{size}}}}},'
        f'{{"name":"root","kind":1,"children":{{"{name}":{child}}}}}]}}'
    )
    (tmp_path / "inner").mkdir()
    with pytest.raises(ValueError, match="index"):
        unpack(b"x" + index.encode()[::-1], tmp_path / "inner")
    assert [path.name for path in tmp_path.rglob("*")] == ["inner"]


def test_a_large_delegates_index_is_followed_by_zeros(tmp_path):
    from executorch.backends.apple.coreml.executorchcoreml import flatten_directory_contents

    for name in ("given", "unpacked"):
        (tmp_path / name).mkdir()
    (tmp_path / "given/weight.bin").write_bytes(b"weights\0")
    unpack(flatten_directory_contents(str(tmp_path / "given")) + bytes(65_570), tmp_path / "unpacked")
    assert (tmp_path / "unpacked/weight.bin").read_bytes() == b"weights\0"
