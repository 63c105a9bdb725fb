"""Each task's whole path in torch, against the publisher's own way of running the checkpoint. Nothing is lowered."""

import json

import pytest
import tokenizers
import torch
import transformers

from engine import EngineError, LoweringError
from engine.hub import published
from engine.hub.checkpoint import Checkpoint
from engine.hub.rehearsal import FolderInTorch, rehearse
from engine.hub.running.answer import Question
from engine.hub.running.asking import answer_from
from engine.hub.tasks.base import Sizes
from engine.hub.tasks.choosing import load_task
from tests.hub import checkpoints

TAGS = ["O", "B-PER", "I-PER", "I-LOC"]
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 8}


def task_in(folder, **sizes):
    return load_task(Checkpoint(folder), None, Sizes(**sizes))


def rehearsed(folder, **sizes):
    published.check_methods(task := task_in(folder, **sizes))
    rehearse(task)
    assert not [note for note in task.notes if note.startswith("warning")]
    return task


def answer(task, scratch, *texts, **options):
    return answer_from(FolderInTorch(task, scratch / "rehearsed"), Question(*texts, **options), lambda piece: None)


@pytest.mark.parametrize("pad_id", [None, -1, checkpoints.END])
def test_a_decoder_classifies_by_the_token_that_the_published_one_takes(tmp_path, pad_id):
    config = transformers.MistralConfig(**checkpoints.DECODER | {"pad_token_id": pad_id}, sliding_window=5)
    checkpoints.saved(
        tmp_path, transformers.AutoModelForSequenceClassification, config, checkpoints.tokenizer("$A </s>")
    )
    assert rehearsed(tmp_path, context=120).model.config.pad_token_id == pad_id


def test_the_settings_of_sentence_transformers(tmp_path):
    checkpoints.embedder(tmp_path, {"pooling_mode": "mean"}, {"use_residual": True}, truncate_dim=5)
    (settings := tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 40, "do_lower_case": true}')
    task = rehearsed(tmp_path)
    assert task.context == 40 and len(answer(task, tmp_path, "Hi").embedding) == 5
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "rehearsed/tokenizer.json")).truncation is None
    task.pooling.steps[0].residual = None
    with pytest.raises(LoweringError, match=r"would not answer as .* the vector has a signal to noise of"):
        rehearse(task)
    with pytest.raises(EngineError, match=r"`max_seq_length` of .* is 40"):
        task_in(tmp_path, context=41)
    settings.write_text('{"processing_kwargs": {"text": {"add_special_tokens": false}}}')
    with pytest.raises(EngineError, match="sets `processing_kwargs`, which is not supported"):
        task_in(tmp_path)


def test_a_cross_encoders_own_activation(tmp_path):
    checkpoints.text_classifier(tmp_path, labels=["a"], sbert_ce_default_activation_function="torch.nn.Identity")
    task = rehearsed(tmp_path, context=40)
    task.manifest.scores = "sigmoid"
    with pytest.raises(LoweringError, match="its labels lack"):
        rehearse(task)
    checkpoints.text_classifier(tmp_path, sentence_transformers={"activation_fn": "torch.nn.Softplus"})
    with pytest.raises(EngineError, match=r"`activation_fn` of .* is torch\.nn\.Softplus"):
        task_in(tmp_path)


def test_an_adapter_is_merged(tmp_path):
    import peft

    base = checkpoints.text_classifier(tmp_path)
    tuned = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    base.classifier.modules_to_save.default.weight.data *= -2
    tuned.save_pretrained(tmp_path)
    task = rehearsed(tmp_path, context=40)
    example = task.example("Hi")
    torch.testing.assert_close(task.result(task.in_torch, example), tuned(**example).logits)
    assert not any("lora" in name or "original" in name for name in task.model.state_dict())
    (tmp_path / "config.json").unlink()
    with pytest.raises(EngineError, match="is an adapter without its base model"):
        Checkpoint(tmp_path)


def test_entities(tmp_path):
    checkpoints.text_classifier(tmp_path, transformers.AutoModelForTokenClassification, TAGS)
    found = answer(rehearsed(tmp_path, context=120), tmp_path, text := "Ada Quill, of Zürich").entities
    assert found and all(each.text == text[each.start : each.end] and each.label != "O" for each in found)


def test_an_answer_is_a_span_of_the_passage(tmp_path):
    checkpoints.text_classifier(tmp_path, transformers.AutoModelForQuestionAnswering, ["start", "end"])
    found = answer(rehearsed(tmp_path, context=60), tmp_path, "Who?", pair=(passage := "Ada Quill wrote it."))
    assert found.text == passage[found.start : found.end] != "" and 0 < found.score < 1


@pytest.mark.parametrize(
    ("kind", "config", "width"),
    [
        ("Dinov2Model", transformers.Dinov2Config(**VISION), 16),
        ("CLIPVisionModelWithProjection", transformers.CLIPVisionConfig(**VISION, projection_dim=4), 4),
        ("CLIPModel", transformers.CLIPConfig(vision_config=VISION, text_config=VISION, projection_dim=6), 6),
    ],
)
def test_image_embeddings(tmp_path, kind, config, width):
    getattr(transformers, kind)(config).save_pretrained(tmp_path)
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16).save_pretrained(tmp_path)
    task = rehearsed(tmp_path)
    assert task.result(task.in_torch, task.own_examples()[1]).shape == (1, width)
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, do_center_crop=False).save_pretrained(tmp_path)
    with pytest.raises(EngineError, match="gives each shape of picture another `size`"):
        task_in(tmp_path)


def test_padding_changes_no_box(tmp_path):
    checkpoints.detector(tmp_path)
    task = rehearsed(tmp_path)
    assert (task.size, task.manifest.inputs) == ([64, 64], ["pixel_values", "pixel_mask"])
    task.methods["forward"].module._is_padded = False  # The model's own mask is not enough.
    with pytest.raises(LoweringError, match="its objects lack"):
        rehearse(task)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("wav2vec2", {}),
        ("hubert", {"feat_extract_norm": "layer", "do_stable_layer_norm": True}),
        ("data2vec-audio", {}),
    ],
)
def test_padding_changes_no_frame(tmp_path, family, settings):
    checkpoints.ctc_model(tmp_path, family, **settings)
    assert json.loads(rehearsed(tmp_path).manifest.to_bytes())["lengths"] == [160_000]
