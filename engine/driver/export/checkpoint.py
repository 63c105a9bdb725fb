"""A checkpoint on the hub or in a folder. Each way in which loading it can fail becomes an error with a way out."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import errors

from engine.driver.export.dependencies import require_extra
from engine.errors import EngineError, first_line
from engine.terminal import counted

_ADAPTER = "adapter_config.json"
_OR_LOCAL = "or name a local folder that holds the checkpoint"


class Checkpoint:
    def __init__(self, source: str | os.PathLike[str], trust_remote_code: bool = False) -> None:
        self.name = os.fspath(source)
        self._is_local, self._trusted = Path(self.name).is_dir(), trust_remote_code
        if Path(self.name).is_file():
            raise EngineError(f"{self.name} is a file; name the checkpoint's folder, which has its config.json")
        self._cache_only = not self._is_local and not self._hub_answers()
        # The keywords for each `from_pretrained`.
        self.loading = {"trust_remote_code": trust_remote_code, "local_files_only": self._cache_only}
        if self.file("config.json") is None:
            if self.file(_ADAPTER):
                raise EngineError(
                    f"{self.name} is an adapter without its base model; merge the two with peft's merge_and_unload, "
                    "and export what save_pretrained then writes"
                )
            raise EngineError(
                f"{self.name} has no config.json, so it is not a transformers checkpoint; name a folder that "
                "save_pretrained wrote, or a model on the hub"
            )
        self.config = self.load(transformers.AutoConfig, "config.json")

    def _hub_answers(self) -> bool:
        """Asked once, since the client would wait and try again for each file."""
        try:
            address = huggingface_hub.hf_hub_url(self.name, "config.json")
            huggingface_hub.get_hf_file_metadata(address, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:
            return isinstance(error, errors.HfHubHTTPError)
        return True

    def file(self, name: str) -> Path | None:
        """The local path of one of the checkpoint's files, or None if it has no such file."""
        if self._is_local:
            return path if (path := Path(self.name, name)).is_file() else None
        with self._reporting_failure(name), contextlib.suppress(errors.RemoteEntryNotFoundError):
            try:
                return Path(huggingface_hub.hf_hub_download(self.name, name, local_files_only=self._cache_only))
            except errors.LocalEntryNotFoundError:
                # The hub was not reached. Of a checkpoint that is cached, the cache has all that is known.
                if not isinstance(huggingface_hub.try_to_load_from_cache(self.name, "config.json"), str):
                    raise
        return None

    def read_json(self, name: str) -> Any:
        """None if there is no such file."""
        with self._reporting_failure(name):
            return json.loads(path.read_bytes()) if (path := self.file(name)) else None

    def load(self, loader: Any, what: str, **options: Any) -> Any:
        with self._reporting_failure(what):
            return loader.from_pretrained(self.name, **self.loading, **options)

    def model(self, loader: Any, unused: str | None = None) -> Any:
        """The model in float32, which is the reference too. Weights of the module `unused` may be missing."""
        if getattr(self.config, "quantization_config", None):
            raise EngineError(f"{self.name} is quantized for another runtime; export the checkpoint it was made from")
        if has_adapter := bool(self.file(_ADAPTER)):
            require_extra("peft", needed_by=f"the adapter in {self.name}")  # Without it, transformers ignores that.
        model, loading = self.load(loader, "weights", dtype=torch.float32, output_loading_info=True)
        if missing := sorted(key for key in loading["missing_keys"] if unused not in key.split(".")):
            raise EngineError(
                f"{self.name} lacks {counted(len(missing), 'weight')} of {type(model).__name__}, such as {missing[0]}, "
                "so the results would be random; choose another --task, or a checkpoint that was trained for this one"
            )
        if has_adapter:
            with self._reporting_failure("adapter"):
                _merge_adapter(model)
        if isinstance(getattr(model.config, "_experts_implementation", None), str):
            with contextlib.suppress(ValueError):  # Only a mixture of experts has this choice.
                model.set_experts_implementation("batched_mm")  # The other forms have shapes that depend on data.
        return model.eval().requires_grad_(False)

    def tokenizer(self) -> Any:
        tokenizer = self.load(transformers.AutoTokenizer, "tokenizer")
        # Without its files, transformers makes a tokenizer that knows little more than the special tokens.
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
            raise EngineError(f"{self.name} has no tokenizer; save the model's tokenizer there with save_pretrained")
        return tokenizer

    @contextlib.contextmanager
    def _reporting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except (EngineError, MemoryError):
            raise
        except Exception as error:
            raise EngineError(self._describe(error, what)) from error

    def _describe(self, error: BaseException, what: str) -> str:
        chain = [error]
        while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
            chain.append(cause)

        def has(kind: Any) -> bool:
            return any(isinstance(each, kind) for each in chain)

        statuses = [each.response.status_code for each in chain if isinstance(each, errors.HfHubHTTPError)]
        if has(errors.GatedRepoError):
            return f"{self.name} is gated: accept its terms on its page on the hub, and sign in with `hf auth login`"
        if has(errors.HFValidationError):
            return f"there is no folder {self.name}, and it is not a name on the hub, which is written OWNER/MODEL"
        if has(errors.RepositoryNotFoundError) or {401, 403} & set(statuses):
            return (
                f"{self.name} was not found: there is no such folder, and the hub has no such model or denies access "
                "to it. Check the name; for a private model, sign in with `hf auth login`"
            )
        if has(errors.LocalEntryNotFoundError):
            why = f"the hub answers with status {statuses[0]}" if statuses else "the hub cannot be reached"
            if huggingface_hub.is_offline_mode():
                return f"{self.name} is not cached, and the hub is in offline mode; unset HF_HUB_OFFLINE, {_OR_LOCAL}"
            return f"{self.name} is not cached, and {why}; check the network connection, {_OR_LOCAL}"
        if "trust_remote_code" in str(error) and not self._trusted:
            return f"{self.name} needs its own code, which was not run; if you trust it, pass --trust-remote-code"
        if isinstance(error, ImportError):
            return f"{self.name} needs a package that is not installed: {' '.join(str(error).split())[:300]}"
        return f"cannot load the {what} of {self.name}: {first_line(error)}"


def _merge_adapter(model: Any) -> None:
    """transformers has put peft's layers around the model's own. Each is replaced by one with the merged weights."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    for name, layer in reversed(list(model.named_modules())):
        if isinstance(layer, AuxiliaryTrainingWrapper):  # Such as a classifier that was trained whole.
            model.set_submodule(name, layer.unload_and_optionally_merge_module(True, True, None))
        elif isinstance(layer, BaseTunerLayer):
            base = layer.get_base_layer()
            if isinstance(getattr(base, "weight", None), torch.nn.Parameter):  # It may be tied to another layer's.
                base.weight = torch.nn.Parameter(base.weight.detach().clone())
            layer.merge(safe_merge=True)
            model.set_submodule(name, base)
