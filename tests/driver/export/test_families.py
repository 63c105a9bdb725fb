"""The methods of other families against their published models, in torch alone."""

import pytest
import torch
import transformers

import engine
from engine import EngineError, LoweringError
from engine.driver.export import agreement
from engine.driver.export.checkpoint import Checkpoint
from engine.driver.export.manifest import Prefill
from engine.driver.export.modules.cache import Chunk
from engine.driver.export.modules.substitutes import Substitutes
from engine.driver.export.rehearsal import rehearse
from engine.driver.export.tasks.base import Sizes
from engine.driver.export.tasks.task_detection import load_task
from engine.driver.export.token_sampler import TokenPicker
from tests.driver.export import checkpoints

TWO = {"num_hidden_layers": 2}
DELTA_RULE = {f"linear_{side}_head_dim": 8 for side in ("key", "value")}
DELTA_RULE |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [3.0] * 16, "rope_theta": 1e4}
LONG_ROPE = {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32}


def task_in(folder, context=20, **sizes):
    return load_task(Checkpoint(folder), None, Sizes(context, **sizes))


def assert_right(task):
    agreement.check_methods(task)  # It leaves the cache full, which must not matter to the next text.
    example = task.own_examples()[1]
    torch.testing.assert_close(task.result(task.in_torch, example), task.published_result(example), atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", TWO | {"sliding_window": 4}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("gpt_neox", {}),
        ("bloom", {}),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 64}),
        ("mixtral", {"num_local_experts": 4}),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4}),
        ("phi3", LONG_ROPE),
        ("lfm2", TWO | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}),
        ("qwen3_5_text", TWO | DELTA_RULE | {"layer_types": ["linear_attention", "full_attention"]}),
        ("mamba", {}),
    ],
)
def test_language_models(tmp_path, family, settings):
    checkpoints.language_model(tmp_path, family, **settings)
    for sizes in ({"chunk": 6}, {"prefill": Prefill.token}):
        assert_right(task_in(tmp_path, **sizes))


def test_qwen3_5_as_it_is_published_gives_its_language_model(tmp_path):
    text = checkpoints.DECODER | TWO | DELTA_RULE | {"layer_types": ["linear_attention", "full_attention"]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    checkpoints.saved(tmp_path, transformers.AutoModelForImageTextToText, config, checkpoints.tokenizer())
    rehearse(task := task_in(tmp_path, chunk=6))
    assert (task.name, task.prefill) == ("text-generation", "chunked") and "takes only text" in task.notes[0]


def test_an_answer_that_is_not_generates_is_refused(tmp_path, monkeypatch):
    model = checkpoints.language_model(tmp_path)
    model.generation_config.update(repetition_penalty=0.1, stop_strings=["x"])
    model.generation_config.save_pretrained(tmp_path)
    rehearse(task := task_in(tmp_path))
    monkeypatch.setattr(TokenPicker, "__call__", lambda _, tokens, logits: int(logits.argmax()))
    with pytest.raises(LoweringError, match="would not answer as"):
        rehearse(task)


def test_t5_with_its_scaled_tied_head(tmp_path):
    checkpoints.translator(tmp_path, "t5", num_layers=1, num_heads=2, d_kv=8, d_ff=32)
    assert_right(task_in(tmp_path, context=200))


def test_attention_that_ignores_the_positions_is_refused(tmp_path):
    checkpoints.language_model(tmp_path, "gpt_neo", attention_types=[[["local"], 1]], num_layers=1, window_size=4)
    with pytest.raises(LoweringError, match="differs from the published model even in torch"):
        agreement.check_methods(task_in(tmp_path))


@pytest.mark.parametrize(
    ("family", "settings", "options", "problem"),
    [
        ("rwkv", TWO, {}, "it keeps other state"),
        ("mpt", {}, {}, "MptForCausalLM is not supported, since torch.export cannot trace it"),
        ("mamba", {}, {"prefill": "ranged"}, "is for attention alone"),
        ("phi3", LONG_ROPE, {"context": 33}, "takes at most 32 tokens"),
        ("llama", {}, {"chunk": 21}, "--chunk is from 2 to the context of 20"),
        ("llama", {}, {"chunk": 4, "prefill": "token"}, "--chunk does not apply"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, family, settings, options, problem):
    checkpoints.language_model(tmp_path, family, **settings)
    with pytest.raises(EngineError, match=problem):
        engine.export(tmp_path, tmp_path / "out", **{"context": 20} | options)


def test_the_whole_context_is_judged_at_each_length_of_call(tmp_path):
    checkpoints.language_model(tmp_path)
    task = task_in(tmp_path, context=1024)
    example = task.own_examples()[1]
    late = [len(positions) for _, positions in example.steps() if positions[0] >= 768]
    assert example.ends[-1] == 1024 and {1, 5, 32} <= set(late)
    got = (want := task.published_result(example)).clone()
    got[-1] *= 1.15  # The text as a whole would pass.
    assert agreement.decibels(got, want) > 30
    assert [agreement.decibels(*rows) > 30 for _, *rows in task.stretches(got, want)] == [True, True, True, False]


def test_alibi_is_small_near_each_query(tmp_path):
    model = checkpoints.language_model(tmp_path, "bloom")
    with Substitutes(model).during(Chunk(torch.arange(2000, 2002), 2048, 4)):
        bias = model.transformer.build_alibi_tensor(torch.ones(1, 2048), 2, torch.float32)
    assert bias[0, :2, 1999:2002].tolist() == [[-1 / 16, 0, 0], [-2 / 16, -1 / 16, 0]]


def test_a_file_that_is_far_from_the_published_model_is_refused():
    want = torch.randn(4, 50, generator=torch.Generator().manual_seed(0))
    assert agreement.require_agreement("it", want * 1.01, want) == pytest.approx(40, abs=1)
    for wrong in (want * 1.1, want * torch.nan, want[:2]):
        with pytest.raises(LoweringError, match="against the published model, and needs 30"):
            agreement.require_agreement("it", wrong, want)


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
    calls = task_in(tmp_path / "decoder", chunk=2).fitted((torch.tensor([[7, 8, 9]]), torch.arange(3)))
    assert [(tokens.tolist(), positions.tolist()) for tokens, positions in calls] == [([[7, 8]], [0, 1]), ([[9]], [2])]
    checkpoints.embedder(tmp_path / "encoder", {"pooling_mode": "mean"})
    batch = checkpoints.tokenizer()(["a", "bc"], padding=True, return_tensors="pt")
    calls = task_in(tmp_path / "encoder", context=4).fitted(batch)
    assert [mask.tolist() for _, mask in calls] == [[[1, 1, 0, 0]], [[1, 1, 1, 0]]]
