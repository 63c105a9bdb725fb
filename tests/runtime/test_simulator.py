"""ExecuTorch's own runtime and LLM runner, with the simulated Core ML backend."""

import gc
import json
import string

import pytest
import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch.export import Dim

import engine
from engine.driver.pipeline.lowering import stock_partitioner
from engine.runtime.execution.simulator import backend, library
from examples import decoder
from tests.models import export, values
from tests.runtime import support
from tests.runtime.support import on_runtime, pte
from tools import compare_runtimes

pytestmark = pytest.mark.usefixtures("simulator")


def test_a_range_of_sizes_runs():
    engine.simulate()  # A second call changes nothing.
    program = on_runtime(support.ranged())
    for x in (values(4, 8), values(8, 5)):
        torch.testing.assert_close(program("forward", x)[0], x.sin(), atol=3e-3, rtol=0)


@pytest.mark.parametrize(
    ("file", "inputs", "words"),
    [
        (support.ranged, [values(2, 6)], "a size of 4 to 8 in dim 0"),
        (support.ranged, [values(4, 12)], "a size of 4 to 8 in dim 1"),
        (support.ranged, [values(9, 8)], r"the largest allowed is \[8, 8\]"),
        (support.ranged, [values(32)], "must have rank 2"),
        (support.ranged, [values(4, 4).double()], "must be float32, not float64"),
        (support.ranged, [3], "must be a tensor"),
        (support.ranged, [], "takes 1 input, and was given 0"),
        (support.enumerated, [values(1, 5)], r"takes only \[\[1, 4\], \[1, 16\]\]"),
    ],
)
def test_interpret_refuses_what_the_runtime_refuses(file, inputs, words):
    with pytest.raises((RuntimeError, ValueError)):
        on_runtime(file())("forward", *inputs)
    with pytest.raises(engine.EngineError, match=words):
        engine.interpret(file())("forward", *inputs)


def test_the_runtimes_error_gives_the_delegates_reason():
    with pytest.raises(RuntimeError, match="a size of 4 to 8 in dim 0"):
        on_runtime(support.ranged())("forward", values(2, 6))


def test_a_number_must_be_the_exported_one_and_a_static_shape_exact():
    file = to_edge(export(lambda s, x, n: x * n, values(2, 3), 3)).to_executorch().buffer
    for program in (on_runtime(file), engine.interpret(file)):
        torch.testing.assert_close(program("forward", values(2, 3).numpy(), 3)[0], values(2, 3) * 3)
        for inputs in ([values(2, 3), 4], [values(2, 3), 3.0], [values(3, 2), 3]):
            with pytest.raises((RuntimeError, ValueError), match=r"(?i)input"):
                program("forward", *inputs)


def test_a_dtype_that_the_delegate_cannot_return_is_refused():
    program = export(lambda s, x: x.abs().to(torch.int8), values(4))
    stock = stock_partitioner(engine.RulesPartitioner("ios18"))
    file = to_edge_transform_and_lower(program, partitioner=[stock]).to_executorch().buffer
    for load in (on_runtime, engine.interpret):
        with pytest.raises((RuntimeError, engine.EngineError), match="int8, which the runtime cannot return"):
            load(file)("forward", values(4))


def test_integers_bools_and_scalars_cross_the_delegates_edge():
    def body(s, ids, mask, gain):
        return ids + 1, ~mask, (ids * mask).sum() * gain

    inputs = torch.arange(32), torch.arange(32) % 2 == 0, torch.tensor(0.5)
    file = pte(export(body, *inputs))
    assert b"CoreMLBackend" in file
    torch.testing.assert_close(on_runtime(file)("forward", *inputs), body(None, *inputs))


def test_each_loaded_delegate_has_its_own_state_until_it_is_unloaded():
    gc.collect()
    loaded, x = backend._installed[0].delegates, torch.ones(32)
    before = len(loaded)
    first, second = on_runtime(support.two_counters()), on_runtime(support.two_counters())
    calls = [(first, "up"), (first, "../down"), (first, "up"), (second, "up")]
    assert [float(program(method, x)[0][0]) for program, method in calls] == [2, -2, 4, 2]
    assert len(loaded) == before + 3
    del first, second, calls
    gc.collect()
    assert len(loaded) == before


def test_loading_a_method_late_does_not_reset_a_buffer_that_it_never_uses():
    step = export(lambda s, x: s.total.add_(x) * 2, values(32), total=torch.full((32,), 5.0))
    other = export(lambda s, x: x.cos() * 100, values(32), total=torch.full((32,), 5.0))
    program, x = on_runtime(pte({"step": step, "other": other}, "ios17")), torch.ones(32)
    assert [round(float(program(method, x)[0][0])) for method in ("step", "other", "step")] == [12, 54, 14]


@pytest.mark.parametrize("seed", range(3))
def test_interpret_agrees_with_the_runtime_on_a_random_program(seed):
    assert compare_runtimes.first_difference(seed) is None


@pytest.mark.slow
def test_the_stock_llm_runner_writes_what_eager_writes(tmp_path):
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    letters, prompt, count = string.ascii_letters + string.digits + "+/", "hello", 12
    torch.manual_seed(0)
    model = decoder.Decoder(layers=1, words=len(letters)).eval().requires_grad_(False)
    model.embed.weight *= 0.05  # So that the next token depends on the cache, and not only on the latest token.
    tokens, length = torch.tensor([[letters.index(letter) for letter in prompt]]), Dim("length", min=1, max=31)
    program = torch.export.export(model, (tokens, torch.arange(5)), dynamic_shapes=({1: length}, {0: length}))
    metadata = {"get_max_seq_len": 31, "get_max_context_len": 31, "enable_dynamic_shape": True, "get_eos_ids": [99]}
    partitioner = engine.RulesPartitioner("ios18", fix=True)
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner], constant_methods=metadata)
    assert [state.placement for state in partitioner.plan.state] == ["coreml"] * 2
    (tmp_path / "model.pte").write_bytes(engine.to_executorch(edge).buffer)
    vocabulary = {"type": "BPE", "vocab": {letter: n for n, letter in enumerate(letters)}, "merges": []}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False}
    tokenizer = {"model": vocabulary, "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))

    pieces, config = [], GenerationConfig(echo=False, max_new_tokens=count, temperature=0.0)
    TextLLMRunner(str(tmp_path / "model.pte"), str(tmp_path / "tokenizer.json")).generate(prompt, config, pieces.append)
    for _ in range(count):
        tokens = torch.cat([tokens, model(tokens, torch.arange(tokens.shape[1]))[:, -1:].argmax(-1)], dim=1)
    assert "".join(pieces) == "".join(letters[token] for token in tokens[0, len(prompt) :])
    assert len(set(pieces)) > 2


def test_a_damaged_library_is_built_again(tmp_path, monkeypatch):
    (compiler := tmp_path / "compiler.sh").write_text('for last; do :; done; echo code > "$last"')
    monkeypatch.setenv("CXX", f"sh {compiler}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    whole = (built := library.built_library()).read_bytes()
    for damaged in (b"", whole[:-1], b"x" + whole[1:]):
        built.write_bytes(damaged)
        assert library.built_library().read_bytes() == whole


def test_the_library_is_built_once_and_a_missing_part_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    assert library.built_library().is_file()  # From the cache.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(engine.EngineError, match=r"needs a C\+\+17 compiler, and .*no-compiler cannot be run"):
        library.built_library()
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(engine.EngineError, match="the compiler false failed"):
        library.built_library()
    assert list((tmp_path / "coreml-rules").iterdir()) == []
    monkeypatch.setattr(library, "_EXECUTORCH", tmp_path)
    with pytest.raises(engine.EngineError, match=r"lib/libexecutorch\.so.*lacks them"):
        library.built_library()
