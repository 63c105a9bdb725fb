"""What a sentence-transformers checkpoint does after its encoder, as its modules.json lists it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from engine.driver.export.checkpoint import Checkpoint
from engine.driver.export.sentence_settings import module_settings
from engine.errors import EngineError


def _weighted(states: Tensor, weights: Tensor) -> Tensor:
    """The weights are scaled before the sum, which would otherwise come close to float16's limit."""
    return (states * (weights / weights.sum(1, keepdim=True).clamp(min=1))).sum(1)


def last_token(states: Tensor, mask: Tensor) -> Tensor:
    return _weighted(states, mask - torch.nn.functional.pad(mask[:, 1:], (0, 0, 0, 1)))


# Each mode's name, its flag in older checkpoints, and its function of states [1, n, width] and a mask [1, n, 1].
# Where several are on, their results are joined in this order.
_MODES: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda states, mask: states[:, 0]),
    "max": ("max_tokens", lambda states, mask: torch.where(mask > 0, states, states[:, :1]).amax(1)),
    "mean": ("mean_tokens", _weighted),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda states, mask: _weighted(states, mask) * mask.sum(1).sqrt()),
    "weightedmean": (
        "weightedmean_tokens",
        lambda states, mask: _weighted(states, mask * mask.cumsum(1) / mask.sum(1)),
    ),
    "lasttoken": ("lasttoken", last_token),
}


class Pooling(torch.nn.Module):
    def __init__(self, modes: list[str], steps: list[torch.nn.Module], width: int | None = None) -> None:
        """`width` is how many of the vector's values are kept, after all steps."""
        super().__init__()
        self.modes, self.steps, self.width = modes, torch.nn.Sequential(*steps), width

    def forward(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask[..., None].to(states.dtype)
        return self.steps(torch.cat([_MODES[mode][1](states, mask) for mode in self.modes], dim=-1))[:, : self.width]


class _Normalize(torch.nn.Module):
    def forward(self, vector: Tensor) -> Tensor:
        return torch.nn.functional.normalize(vector, dim=-1)


class _Dense(torch.nn.Module):
    def __init__(self, settings: dict[str, Any], activation: torch.nn.Module) -> None:
        super().__init__()
        sizes = settings["in_features"], settings["out_features"]
        self.linear, self.activation_function, self.residual = (
            torch.nn.Linear(*sizes, settings.get("bias", True)),
            activation,
            None,
        )
        if settings.get("use_residual"):
            self.residual = torch.nn.Identity() if sizes[0] == sizes[1] else torch.nn.Linear(*sizes, bias=False)

    def forward(self, vector: Tensor) -> Tensor:
        result = self.activation_function(self.linear(vector))
        return result + self.residual(vector) if self.residual else result


def read_pooling(checkpoint: Checkpoint, listed: list[dict[str, Any]], width: int | None) -> Pooling:
    """`listed` is the content of modules.json."""
    modes, steps = [], list[torch.nn.Module]()
    for module in listed:
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        if kind == "Pooling":
            modes = _modes(checkpoint, folder)
        elif kind == "Dense":
            steps.append(_dense(checkpoint, folder))
        elif kind == "Normalize":
            module_settings(checkpoint, f"{folder}/config.json", ())
            steps.append(_Normalize())
        elif kind != "Transformer" or folder:
            raise EngineError(f"modules.json of {checkpoint.name} lists {module['type']}, which is not supported there")
    if not modes:
        raise EngineError(f"{checkpoint.name} gives no single vector for a text: its modules.json lists no pooling")
    return Pooling(modes, steps, width).eval().requires_grad_(False)


def _settings(checkpoint: Checkpoint, folder: str, *implemented: str) -> dict[str, Any]:
    if (settings := module_settings(checkpoint, f"{folder}/config.json", implemented)) is None:
        raise EngineError(f"{checkpoint.name} lacks {folder}/config.json, which its modules.json refers to")
    return settings


def _modes(checkpoint: Checkpoint, folder: str) -> list[str]:
    flags = (f"pooling_mode_{flag}" for flag, _ in _MODES.values())
    widths = "word_embedding_dimension", "embedding_dimension"
    settings = _settings(checkpoint, folder, "pooling_mode", "include_prompt", *widths, *flags)
    flagged = [mode for mode, (flag, _) in _MODES.items() if settings.get(f"pooling_mode_{flag}")]
    named = settings.get("pooling_mode") or flagged
    modes = [named] if isinstance(named, str) else named
    if unknown := [mode for mode in modes if mode not in _MODES]:
        raise EngineError(f"{checkpoint.name} pools by {unknown[0]!r}; the supported modes are {', '.join(_MODES)}")
    if not settings.get("include_prompt", True):
        raise EngineError(f"{checkpoint.name} turns off `include_prompt` in its pooling, which is not supported")
    return modes


def _dense(checkpoint: Checkpoint, folder: str) -> torch.nn.Module:
    settings = _settings(
        checkpoint, folder, "in_features", "out_features", "bias", "activation_function", "use_residual"
    )
    if path := checkpoint.file(f"{folder}/model.safetensors"):
        weights = safetensors.torch.load_file(path)
    elif path := checkpoint.file(f"{folder}/pytorch_model.bin"):
        weights = torch.load(path, map_location="cpu", weights_only=True)
    else:
        raise EngineError(f"{checkpoint.name} lacks the weights of {folder}")
    # The name is looked up in torch.nn, since importing it would run code of the checkpoint's choice.
    activation = settings.get("activation_function", "torch.nn.Tanh")
    if not (activation.startswith("torch.nn.") and hasattr(torch.nn, name := activation.rpartition(".")[2])):
        raise EngineError(f"{folder} of {checkpoint.name} uses {activation}, which is not a module of torch.nn")
    dense = _Dense(settings, getattr(torch.nn, name)())
    try:
        dense.load_state_dict(weights)
    except RuntimeError as error:
        raise EngineError(f"the weights of {folder} in {checkpoint.name} do not fit its config.json") from error
    return dense
