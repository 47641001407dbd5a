"""A Hugging Face model by name or folder, with the head that its config names."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from infometric.cli.vocabulary import HEADS
from infometric.core.errors import InfometricError, ModelError
from infometric.core.extras import require
from infometric.hf.adapters import Adapter

DType = torch.dtype | str | None

LARGE = 10**9  # parameters

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_OWN_FILE = "For any other model, build it in a Python file and name that, as in model.py:build."


@dataclass(frozen=True)
class Pretrained:
    """A name or folder, whether the code that comes with it may run, and for an adapter, what it goes on."""

    name: str
    trust_remote_code: bool = False
    revision: str | None = None
    base_model: str | None = None

    @cached_property
    def adapter(self) -> Adapter | None:
        """The PEFT adapter that it is, unless a whole model lies beside that."""
        with self._loading("model") as transformers:
            whole = any(file for pattern in _WEIGHTS for file in Path(self.name).glob(pattern))
            found = not whole and transformers.utils.find_adapter_config_file(self.name)
            return Adapter(self.name) if found else None

    def model(self, head: str | None, dtype: DType) -> tuple[Any, str]:
        """The model and its head. One whose weights would be partly random is refused.

        Without a ``dtype`` it is in float32, unless it is large and was saved in half precision.
        """
        if self.adapter:
            return self._adapted(self.adapter, head, dtype)
        head = head or self._head(self._load("AutoConfig", "model"))
        model, missing = self._weights(head, dtype)
        self._refuse_missing(missing, head)
        return model, head

    def tokenizer(self) -> Any:
        """Its tokenizer."""
        return self._or_the_bases(Pretrained._own_tokenizer)

    def image_processor(self) -> Any:
        """Its image processor."""
        require("PIL", "hf", "Reading images")
        return self._or_the_bases(lambda own: own._load("AutoImageProcessor", "image processor"))

    def _adapted(self, adapter: Adapter, head: str | None, dtype: DType) -> tuple[Any, str]:
        base = self._base(adapter)
        try:
            # A trainer's copy of the config knows the classes' names, and the kind of problem.
            config = (self if Path(self.name, "config.json").is_file() else base)._load("AutoConfig", "model")
            config.architectures = [adapter.architecture] if adapter.architecture else config.architectures
            head = head or adapter.head or base._head(config)
            if adapter.classes and adapter.classes != config.num_labels:
                config.num_labels = adapter.classes
            model, missing = base._weights(head, dtype, config=config, ignore_mismatched_sizes=True)
        except ModelError as error:
            if self.base_model:
                raise
            cause = f"{self.name} adapts the model that its adapter_config.json names. {error}"
            raise ModelError(f"{cause}\nIf that is elsewhere, name it with --base-model.") from error
        self._refuse_missing(adapter.lacking(missing), head)
        with self._loading("adapter"):
            return adapter.put_on(model), head

    def _base(self, adapter: Adapter) -> "Pretrained":
        if not (name := self.base_model or adapter.config.base_model_name_or_path):
            raise ModelError(f"{self.name} names no base model.\nName it with --base-model.")
        return Pretrained(name, self.trust_remote_code, None if self.base_model else adapter.config.revision)

    def _default_type(self, head: str) -> torch.dtype:
        """By size and not by free memory, so that every rank and every resumed run makes the same choice."""
        config = self._load("AutoConfig", "model")
        if (saved := config.dtype) not in (torch.bfloat16, torch.float16):
            return torch.float32
        with self._loading("model") as transformers, torch.device("meta"):
            auto = getattr(transformers, f"AutoModelFor{HEADS[head]}")
            size = auto.from_config(config, trust_remote_code=self.trust_remote_code).num_parameters()
        return saved if size > LARGE else torch.float32

    def _weights(self, head: str, dtype: DType, **options: Any) -> tuple[Any, list[str]]:
        """The model, and the names of the weights that its files do not give.

        Kernels from the Hub stay out: they are remote code, and some have no backward pass.
        """
        dtype = dtype or self._default_type(head)
        options |= {"dtype": dtype, "use_kernels": False, "output_loading_info": True}
        model, loading = self._load(f"AutoModelFor{HEADS[head]}", "model", **options)
        return model, sorted([*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])])

    def _refuse_missing(self, missing: list[str], head: str) -> None:
        if missing:
            raise ModelError(
                f"{self.name} has no weights for {', '.join(missing[:3])}{' and more' * (len(missing) > 3)}, "
                f"which its {head} head needs.\nUse a model that was trained and saved with that head."
            )

    def _own_tokenizer(self) -> Any:
        tokenizer = self._load("AutoTokenizer", "tokenizer")
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # made up, for want of files
            raise ModelError(f"{self.name} has no tokenizer.\nSave it there with save_pretrained().")
        return tokenizer

    def _or_the_bases(self, load: Callable[["Pretrained"], Any]) -> Any:
        """An adapter need not come with a tokenizer or a processor."""
        if self.adapter is None:
            return load(self)
        with suppress(ModelError):
            return load(self)
        return load(self._base(self.adapter))

    def _load(self, auto: str, what: str, **options: Any) -> Any:
        options |= {"revision": self.revision} if self.revision else {}
        with self._loading(what) as transformers:
            loader = getattr(transformers, auto)
            return loader.from_pretrained(self.name, trust_remote_code=self.trust_remote_code, **options)

    @contextmanager
    def _loading(self, what: str) -> Iterator[Any]:
        with quiet_transformers() as transformers:
            try:
                yield transformers
            except InfometricError:
                raise
            except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
                raise ModelError(self._explain(what, error)) from error

    def _explain(self, what: str, error: Exception) -> str:
        if "trust_remote_code" in str(error):
            return (
                f"{self.name} comes with code of its own, which has not been run.\n"
                "Read it, and if you trust it pass --trust-remote-code."
            )
        if not Path(self.name).is_dir() and (self.name.startswith((".", os.sep)) or Path(self.name).exists()):
            return f"{self.name} is not a model's folder.\nName one that save_pretrained() wrote. {_OWN_FILE}"
        return f"The {what} {self.name} cannot be loaded: {' '.join(str(error).split())[:300]}"

    def _head(self, config: Any) -> str:
        names = set(config.architectures or ())
        remote = {
            auto: path.rpartition(".")[2]
            for auto, path in getattr(config, "auto_map", {}).items()
            if isinstance(path, str)
        }
        tables = require("transformers.models.auto.modeling_auto", "hf", "A Hugging Face model")
        for head, suffix in HEADS.items():
            spelled = suffix.replace("2Seq", "ToSeqCausal").replace("LM", "Lm")
            table = "".join(f"_{c}" if c.isupper() else c for c in spelled).upper()
            known = getattr(tables, f"MODEL_FOR{table}_MAPPING_NAMES").get(config.model_type, ())
            classes = {remote.get(f"AutoModelFor{suffix}"), *([known] if isinstance(known, str) else known)}
            translates = head.endswith("-lm") and getattr(config, "is_encoder_decoder", False)
            if names & classes and not translates:
                return head
        raise ModelError(
            f"{self.name} is a {', '.join(names) or 'model of no stated architecture'}, and not one of: "
            f"{', '.join(HEADS)}.\nIf it has such a head, name it with --head. {_OWN_FILE}"
        )


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The package, without its reports on loading, which are checked here instead."""
    transformers = require("transformers", "hf", "A Hugging Face model")
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not os.isatty(2):
        logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
