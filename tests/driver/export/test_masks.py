"""An encoder's masks and position biases are made on each call, and are the published model's."""

import pytest
import torch
import transformers

from engine.driver.export.checkpoint import Checkpoint
from engine.driver.export.manifest import TaskName
from engine.driver.export.tasks.base import Sizes
from engine.driver.export.tasks.task_detection import load_task
from engine.driver.pipeline.lowering import configure_lowering
from tests.driver.export import checkpoints

SETTINGS = {
    "t5": {"d_kv": 8, "d_ff": 32},
    "deberta-v2": {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]},
    "mistral": checkpoints.DECODER | {"hidden_size": 32, "sliding_window": 9},
}


def embedder(folder, family, context):
    settings = checkpoints.ENCODER | {"initializer_range": 0.3} | SETTINGS.get(family, {})
    config = transformers.AutoConfig.for_model(family, **settings, max_position_embeddings=context + 2)
    checkpoints.saved(folder, transformers.AutoModel, config, checkpoints.tokenizer())
    return load_task(Checkpoint(folder), TaskName.sentence_embeddings, Sizes(context))


@pytest.mark.parametrize("family", ["t5", "mpnet", "deberta-v2"])
def test_a_position_bias_is_the_published_one(tmp_path, family):
    task = embedder(tmp_path, family, 45)
    for example in task.own_examples()[2:4]:  # One is padded, and one fills the context.
        torch.testing.assert_close(task.result(task.in_torch, example), task.published_result(example))


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        ("bert", "eager"),
        pytest.param("t5", "sdpa", marks=pytest.mark.slow),
        pytest.param("mistral", "sdpa", marks=pytest.mark.slow),
    ],
)
def test_a_file_stores_no_mask(tmp_path, family, attention):
    task = embedder(tmp_path, family, 600)
    task.model.set_attn_implementation(attention)
    program = torch.export.export(task.methods["forward"].module, task.methods["forward"].example)
    assert len(configure_lowering({"forward": program}, None, trial=False).pte.buffer) < 600 * 600
