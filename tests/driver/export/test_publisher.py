"""Each task's whole path in torch, against the publisher's own way of running the checkpoint. Nothing is lowered."""

import json
import string

import pytest
import tokenizers
import torch
import transformers

from engine import EngineError, LoweringError
from engine.driver.export import agreement, samples
from engine.driver.export.checkpoint import Checkpoint
from engine.driver.export.inference.answer import Question
from engine.driver.export.inference.greedy_decoder import DecoderRun
from engine.driver.export.inference.run import answer_from
from engine.driver.export.manifest import Prefill
from engine.driver.export.rehearsal import FolderInTorch, rehearse
from engine.driver.export.tasks.base import Sizes
from engine.driver.export.tasks.task_detection import load_task
from tests.driver.export import checkpoints

TAGS = ["O", "B-PER", "I-PER", "I-LOC"]
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 8}


def task_in(folder, **sizes):
    return load_task(Checkpoint(folder), None, Sizes(**sizes))


def rehearsed(folder, **sizes):
    agreement.check_methods(task := task_in(folder, **sizes))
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


@pytest.mark.parametrize("family", ["detr", "table-transformer"])
def test_padding_changes_no_box(tmp_path, family):
    checkpoints.detector(tmp_path, family)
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
        ("wavlm", {}),
    ],
)
def test_padding_changes_no_frame(tmp_path, family, settings):
    checkpoints.ctc_model(tmp_path, family, **settings)
    assert json.loads(rehearsed(tmp_path).manifest.to_bytes())["lengths"] == [160_000]


@pytest.mark.parametrize("template", ["$A", "<s> $A"])
def test_a_sample_that_is_read_by_token_has_one_start_token(tmp_path, template):
    checkpoints.language_model(tmp_path)
    checkpoints.tokenizer(template).save_pretrained(tmp_path)
    tokens = task_in(tmp_path, prefill=Prefill.token, context=16).own_examples()[0].tokens[0]
    assert tokens[0] == checkpoints.START != tokens[1]


def test_a_sound_on_which_the_published_model_is_unstable_judges_no_file(tmp_path, monkeypatch):
    checkpoints.ctc_model(tmp_path)
    first, second = (samples.sounds(16_000, draw)[-1] for draw in range(2))
    assert torch.equal(task_in(tmp_path).own_examples()[1], first)
    factors, real = iter([2.0]), transformers.Wav2Vec2ForCTC.forward

    def unstable_once(model, values):
        return transformers.modeling_outputs.CausalLMOutput(logits=real(model, values).logits * next(factors, 1.0))

    monkeypatch.setattr(transformers.Wav2Vec2ForCTC, "forward", unstable_once)
    assert torch.equal(task_in(tmp_path).own_examples()[1], second)


@pytest.mark.parametrize(
    ("settings", "start"),
    [
        ({"language": "german", "task": "translate"}, [checkpoints.GERMAN, 20]),
        ({"language": "<|en|>"}, [checkpoints.ENGLISH, checkpoints.TRANSCRIBE]),
        ({"forced_decoder_ids": [[1, checkpoints.GERMAN], [2, 20]]}, [checkpoints.GERMAN, 20]),
    ],
)
def test_whispers_saved_language_and_task(tmp_path, monkeypatch, settings, start):
    checkpoints.transcriber(tmp_path, **settings)
    task, fed = task_in(tmp_path), []
    monkeypatch.setattr(
        DecoderRun, "feed", lambda run, token, feed=DecoderRun.feed: fed.append(token) or feed(run, token)
    )
    rehearse(task)
    assert fed[1:4] == [*start, checkpoints.NO_TIMESTAMPS]


def test_silence_gives_no_text(tmp_path, monkeypatch):
    checkpoints.transcriber(tmp_path)
    task = task_in(tmp_path)
    task.tokenizer.add_tokens("<|nospeech|>")
    folder = FolderInTorch(task, tmp_path / "rehearsed")
    folder.skips_silence, in_torch, quiet = True, folder.call, []

    def call(method, *given):  # A random model does not know silence.
        if method == "encoder":
            quiet[:] = [bool(given[0].std() == 0)]
            return in_torch(method, *given)
        return torch.nn.functional.pad(in_torch(method, *given), (0, 1), value=30 if quiet[0] else -30)

    monkeypatch.setattr(folder, "call", call)
    sound = torch.cat([torch.zeros(17000), torch.rand(8000) - 0.5]).numpy()
    for end, tokens in ((17000, 0), (25000, 2)):
        path = checkpoints.write_sound(tmp_path / "sound.wav", [sound[:end]], 16000, "pcm_f32le")
        got = answer_from(folder, Question(input=path, max_new_tokens=2), lambda piece: None)
        assert len(got.tokens) == tokens and "hears no speech from 0.0 to 0.8 s" in got.notes[0]


def test_a_translators_languages(tmp_path):
    letters = ["<s>", "<pad>", "</s>", "<unk>", "▁", *string.printable[:94], "deu_Latn", "eng_Latn", "fra_Latn"]
    vocabulary = {name: number for number, name in enumerate(letters)}
    tokenizer = transformers.NllbTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=letters[-3:])
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
    config = transformers.M2M100Config(**checkpoints.PAIRED | ids)
    model = checkpoints.saved(tmp_path, transformers.AutoModelForSeq2SeqLM, config, tokenizer)
    task = rehearsed(tmp_path, context=16)
    tokenizer.src_lang = "fra_Latn"
    source = tokenizer("Salut", return_tensors="pt")
    want = model.generate(**source, forced_bos_token_id=vocabulary["deu_Latn"], max_new_tokens=5)[0, 1:].tolist()
    assert (
        answer(task, tmp_path, "Salut", language="deu_latn", source_language="fra_Latn", max_new_tokens=5).tokens
        == want
    )
    for language, problem in ((None, "so give --language"), ("de", "its codes are deu_Latn, eng_Latn, fra_Latn")):
        with pytest.raises(EngineError, match=problem):
            answer(task, tmp_path, "Salut", language=language)
