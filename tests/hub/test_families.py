"""The methods of other families against their published models, in torch alone."""

import pytest
import torch

from engine import EngineError, LoweringError
from engine.hub import published
from engine.hub.checkpoint import Checkpoint
from engine.hub.tasks.base import Sizes
from engine.hub.tasks.choosing import load_task
from tests.hub import checkpoints


def task_in(folder, context=20):
    return load_task(Checkpoint(folder), None, Sizes(context))


def assert_right(task):
    published.check_methods(task)  # It leaves the cache full, which must not matter to the next text.
    example = task.own_examples()[1]
    torch.testing.assert_close(task.result(task.in_torch, example), task.published_result(example), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"sliding_window": 4, "num_hidden_layers": 2}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("gpt_neox", {}),
        ("bloom", {}),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 64}),
        ("mixtral", {"num_local_experts": 4}),
    ],
)
def test_language_models(tmp_path, family, settings):
    checkpoints.language_model(tmp_path, family, **settings)
    assert_right(task_in(tmp_path))


def test_t5_with_its_scaled_tied_head(tmp_path):
    checkpoints.translator(tmp_path, "t5", num_layers=1, num_heads=2, d_kv=8, d_ff=32)
    assert_right(task_in(tmp_path, context=200))


def test_attention_that_ignores_the_positions_is_refused(tmp_path):
    checkpoints.language_model(tmp_path, "gpt_neo", attention_types=[[["local"], 1]], num_layers=1, window_size=4)
    with pytest.raises(LoweringError, match="differs from the published model even in torch"):
        published.check_methods(task_in(tmp_path))


def test_recurrent_state_is_refused(tmp_path):
    checkpoints.language_model(tmp_path, "mamba")
    with pytest.raises(EngineError, match="keeps other state than attention's keys and values"):
        task_in(tmp_path)


def test_a_file_that_is_far_from_the_published_model_is_refused():
    want = torch.randn(4, 50, generator=torch.Generator().manual_seed(0))
    assert published.require_agreement("it", want * 1.01, want) == pytest.approx(40, abs=1)
    for wrong in (want * 1.1, want * torch.nan, want[:2]):
        with pytest.raises(LoweringError, match="against the published model, and needs 30"):
            published.require_agreement("it", wrong, want)


@pytest.mark.parametrize(
    ("mode", "pooled"),
    [
        ("cls", lambda states: states[0]),
        ("max", lambda states: states.amax(0)),
        ("lasttoken", lambda states: states[-1]),
        ("mean_sqrt_len_tokens", lambda states: states.sum(0) / 5**0.5),
        ("weightedmean", lambda states: torch.arange(1.0, 6) @ states / 15),
    ],
)
def test_pooling_ignores_the_padding(tmp_path, mode, pooled):
    model, weight = checkpoints.embedder(tmp_path, {"pooling_mode": mode})
    task = task_in(tmp_path)
    want = torch.tanh(weight @ pooled(model(task.example("a")["input_ids"])[0][0]))
    torch.testing.assert_close(task.result(task.in_torch, task.example("a"))[0], want / want.norm())


def test_a_users_calls_are_fitted_to_the_files_shapes(tmp_path):
    checkpoints.language_model(tmp_path / "decoder")
    calls = task_in(tmp_path / "decoder").fitted((torch.tensor([[7, 8]]), torch.arange(2)))
    assert [(tokens.tolist(), positions.tolist()) for tokens, positions in calls] == [([[7]], [0]), ([[8]], [1])]
    checkpoints.embedder(tmp_path / "encoder", {"pooling_mode": "mean"})
    batch = checkpoints.tokenizer()(["a", "bc"], padding=True, return_tensors="pt")
    calls = task_in(tmp_path / "encoder", context=4).fitted(batch)
    assert [mask.tolist() for _, mask in calls] == [[[1, 1, 0, 0]], [[1, 1, 1, 0]]]
