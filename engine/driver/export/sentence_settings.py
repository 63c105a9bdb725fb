"""The settings that sentence-transformers saves beside a model. One that we do not implement is refused by name."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from engine.driver.export.checkpoint import Checkpoint
from engine.errors import EngineError

_OF_THE_MODEL = "config_sentence_transformers.json"
# Older releases named the file after the model's family.
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# The values that change nothing, for the settings that we do not implement.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "transformer_task": ("feature-extraction", "sequence-classification"),
    "module_input_name": ("sentence_embedding",),
    "module_output_name": ("sentence_embedding", "token_embeddings", "scores"),
    "modality_config": tuple(
        {"text": {"method": "forward", "method_output_name": name}} for name in ("last_hidden_state", "logits")
    ),
    "unpad_inputs": (True,),
}


def module_settings(checkpoint: Checkpoint, file: str, implemented: Collection[str]) -> dict[str, Any] | None:
    """None if there is no such file."""
    settings = checkpoint.read_json(file)
    for name, value in (settings or {}).items():
        if value and name not in implemented and value not in _NEUTRAL.get(name, ()):
            raise EngineError(f"{file} of {checkpoint.name} sets `{name}`, which is not supported")
    return settings


def model_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings of the whole model and of its encoder. sentence-transformers reads them only with a modules.json."""
    if not checkpoint.file("modules.json"):
        return {}
    files = (f"sentence_{family}_config.json" for family in _FAMILIES)
    found = (module_settings(checkpoint, file, ("max_seq_length", "do_lower_case")) for file in files)
    return (checkpoint.read_json(_OF_THE_MODEL) or {}) | next(filter(None, found), {})


def cross_encoder_activation(checkpoint: Checkpoint, settings: dict[str, Any]) -> str | None:
    """The name of the module that turns logits into scores. None if the checkpoint is no cross-encoder."""
    config = checkpoint.config
    own = getattr(config, "sentence_transformers", None) or {}
    legacy = getattr(config, "sbert_ce_default_activation_function", None)
    if path := settings.get("activation_fn") or own.get("activation_fn") or legacy:
        return path
    if own or settings.get("model_type") == "CrossEncoder":
        return "torch.nn.Sigmoid" if config.num_labels == 1 else "torch.nn.Identity"
    return None
