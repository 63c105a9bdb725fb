"""Answers questions in the publisher's own way: with a pipeline, `generate` or sentence-transformers.

This is the reference for a whole folder. It loads the checkpoint anew, and uses none of the export's code or objects.
"""

from __future__ import annotations

import itertools
import wave
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from engine.driver.export.inference.answer import Question

# Takes a question, and returns the fields of the answer.
Publisher = Callable[[Question], dict[str, Any]]
_IN_FLOAT32 = {"dtype": torch.float32}


def _pipeline(task: str, source: str, loading: dict[str, Any]) -> Any:
    trusted = loading["trust_remote_code"]
    own = {"local_files_only": True} if loading["local_files_only"] else {}
    return transformers.pipeline(task, source, device="cpu", trust_remote_code=trusted, **own, **_IN_FLOAT32)


def _samples(question: Question) -> np.ndarray:
    with wave.open(str(question.input)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def sentence_embedder(source: str, loading: dict[str, Any]) -> Publisher:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(source, device="cpu", model_kwargs=dict(_IN_FLOAT32), **loading)
    return lambda question: {"embedding": model.encode(question.prompt or "", show_progress_bar=False).tolist()}


def cross_encoder(source: str, loading: dict[str, Any]) -> Publisher:
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(source, device="cpu", model_kwargs=dict(_IN_FLOAT32), **loading)

    def answer(question: Question) -> dict[str, Any]:
        scores = model.predict([(question.prompt, question.pair)], show_progress_bar=False).flatten().tolist()
        return {"labels": [{"label": model.config.id2label[n], "score": score} for n, score in enumerate(scores)]}

    return answer


def text_classifier(source: str, loading: dict[str, Any]) -> Publisher:
    classify = _pipeline("text-classification", source, loading)
    return lambda question: {"labels": classify({"text": question.prompt, "text_pair": question.pair}, top_k=None)}


def tagger(source: str, loading: dict[str, Any]) -> Publisher:
    tag = _pipeline("token-classification", source, loading)

    def answer(question: Question) -> dict[str, Any]:
        found = tag(question.prompt, aggregation_strategy="simple")
        return {
            "entities": [
                {"label": e["entity_group"], "start": e["start"], "end": e["end"], "score": float(e["score"])}
                for e in found
            ]
        }

    return answer


def question_answerer(source: str, loading: dict[str, Any]) -> Publisher:
    """transformers 5 has no pipeline for this, so every span is scored with the model's own logits."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **loading)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(source, **loading, **_IN_FLOAT32)

    def answer(question: Question) -> dict[str, Any]:
        tokens = tokenizer(question.prompt, question.pair, return_tensors="pt")
        result, parts = model(**tokens), tokens.sequence_ids()
        starts, ends = result.start_logits[0].tolist(), result.end_logits[0].tolist()
        spans = list(itertools.combinations_with_replacement([n for n, part in enumerate(parts) if part == 1], 2))
        spans += [(n, n) for n, name in enumerate(tokens.tokens()) if name == tokenizer.cls_token][:1]
        first, last = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])
        if parts[first] != 1:
            return {"text": ""}
        return {"text": (question.pair or "")[tokens.token_to_chars(first).start : tokens.token_to_chars(last).end]}

    return answer


def image_classifier(source: str, loading: dict[str, Any]) -> Publisher:
    classify = _pipeline("image-classification", source, loading)
    return lambda question: {"labels": classify(str(question.input), top_k=classify.model.config.num_labels)}


def image_embedder(source: str, loading: dict[str, Any]) -> Publisher:
    """The pipeline cannot run a model with two towers, or a tower with its projection."""
    from PIL import Image

    saved_as = "".join((transformers.AutoConfig.from_pretrained(source, **loading).architectures or [])[:1])
    kind = getattr(transformers, saved_as, None)
    if not (hasattr(kind, "get_image_features") or (kind and saved_as.endswith("WithProjection"))):
        embed = _pipeline("image-feature-extraction", source, loading)
        return lambda question: {"embedding": np.ravel(embed(str(question.input), pool=True)).tolist()}
    processor = transformers.AutoImageProcessor.from_pretrained(source, **loading)
    model = getattr(transformers, saved_as).from_pretrained(source, **loading, **_IN_FLOAT32)

    def answer(question: Question) -> dict[str, Any]:
        given = processor(Image.open(str(question.input)), return_tensors="pt")
        if hasattr(model, "get_image_features"):
            return {"embedding": model.get_image_features(**given).pooler_output[0].tolist()}
        return {"embedding": model(**given).image_embeds[0].tolist()}

    return answer


def detector(source: str, loading: dict[str, Any]) -> Publisher:
    detect = _pipeline("object-detection", source, loading)

    def answer(question: Question) -> dict[str, Any]:
        found = detect(str(question.input), threshold=question.threshold)
        return {"objects": [each | {"box": list(each["box"].values())} for each in found]}

    return answer


def ctc_transcriber(source: str, loading: dict[str, Any]) -> Publisher:
    transcribe = _pipeline("automatic-speech-recognition", source, loading)
    return lambda question: {"text": transcribe(_samples(question))["text"]}


def _greedily(question: Question) -> dict[str, Any]:
    """`engine run` says that it does not sample or search, and that it forces no end token at the limit."""
    return {"max_new_tokens": question.max_new_tokens, "do_sample": False, "num_beams": 1, "forced_eos_token_id": None}


def _written(model: Any, tokens: torch.Tensor) -> dict[str, Any]:
    ends = np.ravel(model.generation_config.eos_token_id).tolist()
    return {"tokens": list(itertools.takewhile(lambda token: token not in ends, tokens.tolist()))}


def text_generator(source: str, loading: dict[str, Any], overridden: dict[str, Any]) -> Publisher:
    """`overridden` turns off the generation settings that `engine run` names as not followed."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **loading)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, **loading, **_IN_FLOAT32)
    for name, value in overridden.items():
        setattr(model.generation_config, name, value or None)

    def answer(question: Question) -> dict[str, Any]:
        if tokenizer.chat_template and not question.raw:
            turn = {"role": "user", "content": question.prompt}
            given = tokenizer.apply_chat_template([turn], add_generation_prompt=True, return_tensors="pt").input_ids
        else:
            given = tokenizer(question.prompt, return_tensors="pt").input_ids
        tokens = model.generate(given, attention_mask=torch.ones_like(given), **_greedily(question))[0, len(given[0]) :]
        if tokenizer.chat_template or model.generation_config.eos_token_id is None:
            tokens = tokens[(tokens == tokenizer.eos_token_id).cumsum(0) == 0] if tokenizer.eos_token else tokens
        return _written(model, tokens)

    return answer


def transcriber(source: str, loading: dict[str, Any]) -> Publisher:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(source, **loading)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(source, **loading, **_IN_FLOAT32)

    def answer(question: Question) -> dict[str, Any]:
        features = extractor(_samples(question), sampling_rate=extractor.sampling_rate, return_tensors="pt")
        # Whisper would otherwise start again at each timestamp that it writes.
        once = {"force_unique_generate_call": True, "return_dict_in_generate": True, "output_scores": True}
        result = model.generate(**features, **_greedily(question), **once)
        return _written(model, result.sequences[0, -len(result.scores) :])

    return answer


def translator(source: str, loading: dict[str, Any]) -> Publisher:
    """A question's language is the model's own token for it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, **loading)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source, **loading, **_IN_FLOAT32)

    def answer(question: Question) -> dict[str, Any]:
        text, settings = question.prompt, _greedily(question)
        if question.language and hasattr(tokenizer, "src_lang"):
            settings["forced_bos_token_id"] = tokenizer.convert_tokens_to_ids(question.language)
        elif question.language:
            text = f"{question.language} {text}"
        return _written(model, model.generate(tokenizer(text, return_tensors="pt").input_ids, **settings)[0, 1:])

    return answer
