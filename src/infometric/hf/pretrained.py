"""Load a Hugging Face model or a PEFT adapter, with its tokenizer or image processor, by name or folder."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError

from infometric.core.errors import InfometricError, ModelError
from infometric.core.extras import require
from infometric.core.wording import Option, Phrase
from infometric.hf.adapters import Adapter
from infometric.hf.heads import auto_class_name, head_of_config
from infometric.hf.options import ModelOptions

DType = torch.dtype | str | None

LARGE = 10**9  # parameters, above which a model that was saved in half precision stays in it

_STDERR = 2  # its file descriptor
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class Pretrained:
    """The files of a model or an adapter. Whatever fails to load raises a `ModelError`.

    Attributes:
        name: A folder, or a name on the Hub.
        trust_remote_code: Whether the Python code that comes with the model may run.
        revision: The version on the Hub.
        base_model: For an adapter, the model that it goes on, in place of the one that its config names.
    """

    name: str
    trust_remote_code: bool = False
    revision: str | None = None
    base_model: str | None = None

    @classmethod
    def named_by(cls, options: ModelOptions) -> Self:
        """The files of a model that the options give by its name."""
        return cls(options.model, options.trust_remote_code, base_model=options.base_model)

    @cached_property
    def adapter(self) -> Adapter | None:
        """The PEFT adapter among the files. None if there is none, or if there is a whole model beside it."""
        with self._loading("model") as transformers:
            has_weights = any(any(Path(self.name).glob(pattern)) for pattern in _WEIGHT_FILES)
            if has_weights or not transformers.utils.find_adapter_config_file(self.name):
                return None
            return Adapter(self.name)

    def model(self, head: str | None, dtype: DType) -> tuple[Any, str]:
        """Load the model, and return it with its head. A model that would have random weights is refused.

        Args:
            head: The model's task, one of `options.HEADS`. By default it comes from the config.
            dtype: By default float32, but a half-precision model of over `LARGE` parameters stays as saved.
        """
        if self.adapter:
            return self._adapted_model(self.adapter, head, dtype)
        config = self._config()
        head = head or head_of_config(config, self.name)
        model, missing = self._load_weights(auto_class_name(config, head), dtype)
        self._refuse_missing(missing, head)
        return model, head

    def model_without_weights(self, head: str | None) -> tuple[Any, str]:
        """The model on the meta device, and its head. For an adapter, that is its base model."""
        if self.adapter:
            base = self._base_of(self.adapter)
            config, head = self._adapted_config(self.adapter, base, head)
        else:
            base, config = self, self._config()
            head = head or head_of_config(config, self.name)
        return base._build_empty(config, auto_class_name(config, head)), head

    def tokenizer(self) -> Any:
        """Load the tokenizer. An adapter without one uses its base model's."""
        return self._load_or_use_base(Pretrained._load_tokenizer)

    def image_processor(self) -> Any:
        """Load the image processor. An adapter without one uses its base model's."""
        require("PIL", "hf", "Reading images")
        return self._load_or_use_base(Pretrained._load_image_processor)

    def _adapted_model(self, adapter: Adapter, head: str | None, dtype: DType) -> tuple[Any, str]:
        base = self._base_of(adapter)
        try:
            config, head = self._adapted_config(adapter, base, head)
            auto_class = auto_class_name(config, head, whole=adapter.has_weights_in("language_model"))
            model, missing = base._load_weights(
                auto_class, dtype, config=config, ignore_mismatched_sizes=True
            )
        except ModelError as error:
            if self.base_model:
                raise
            raise ModelError(
                Phrase(
                    "{adapter} adapts the model that its adapter_config.json names. {error}",
                    adapter=self.name,
                    error=error.phrase,
                ),
                remedy=Phrase("If that is elsewhere, name it with {option}.", option=Option("base_model")),
            ) from error

        self._refuse_missing(adapter.missing_weights(missing), head)
        with self._loading("adapter"):
            return adapter.attach_to(model), head

    def _adapted_config(self, adapter: Adapter, base: "Pretrained", head: str | None) -> tuple[Any, str]:
        """The config of the model that an adapter was trained on, and its head."""
        # A trainer saves a config beside the adapter, which has the classes' names and the problem type.
        config = self._config() if Path(self.name, "config.json").is_file() else base._config()
        if adapter.architecture:
            config.architectures = [adapter.architecture]
        if adapter.num_labels and adapter.num_labels != config.num_labels:
            config.num_labels = adapter.num_labels
        return config, head or adapter.head or head_of_config(config, base.name)

    def _base_of(self, adapter: Adapter) -> "Pretrained":
        if self.base_model:
            return Pretrained(self.base_model, self.trust_remote_code)
        if not adapter.config.base_model_name_or_path:
            raise ModelError(
                f"{self.name} names no base model.",
                remedy=Phrase("Name it with {option}.", option=Option("base_model")),
            )
        return Pretrained(
            adapter.config.base_model_name_or_path, self.trust_remote_code, adapter.config.revision
        )

    def _config(self) -> Any:
        return self._load("AutoConfig", component="model")

    def _default_dtype(self, auto_class: str) -> torch.dtype:
        """Choose by size and not by free memory, so that all processes and resumed runs choose alike."""
        config = self._config()
        saved_dtype: torch.dtype = config.dtype
        if saved_dtype not in (torch.bfloat16, torch.float16):
            return torch.float32
        size = self._build_empty(config, auto_class).num_parameters()
        return saved_dtype if size > LARGE else torch.float32

    def _build_empty(self, config: Any, auto_class: str) -> Any:
        with self._loading("model") as transformers, torch.device("meta"):
            loader = getattr(transformers, auto_class)
            return loader.from_config(config, trust_remote_code=self.trust_remote_code)

    def _load_weights(self, auto_class: str, dtype: DType, **options: Any) -> tuple[Any, list[str]]:
        """The model, and the names of the weights that its files lack or have in another shape."""
        quantization = getattr(self._config(), "quantization_config", None) or {}
        if quantization.get("quant_method") == "mxfp4":  # its packed weights need a kernel from the Hub
            with self._loading("model") as transformers:
                options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
        model, loading_info = self._load(
            auto_class,
            component="model",
            dtype=dtype or self._default_dtype(auto_class),
            use_kernels=False,  # kernels from the Hub are remote code, and some have no backward pass
            output_loading_info=True,
            **options,
        )
        mismatched = [name for name, *_ in loading_info["mismatched_keys"]]
        return model, sorted([*loading_info["missing_keys"], *mismatched])

    def _refuse_missing(self, missing: list[str], head: str) -> None:
        if not missing:
            return
        names = ", ".join(missing[:3])
        if len(missing) > 3:
            names += " and more"
        raise ModelError(
            f"{self.name} has no weights for {names}, which its {head} head needs.\n"
            "Use a model that was trained and saved with that head."
        )

    def _load_tokenizer(self) -> Any:
        tokenizer = self._load("AutoTokenizer", component="tokenizer")
        # Without a tokenizer's files, transformers builds one that has next to no vocabulary.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ModelError(f"{self.name} has no tokenizer.\nSave it there with save_pretrained().")
        if not tokenizer.chat_template:
            tokenizer.chat_template = self._chat_template_of_processor()
        return tokenizer

    def _chat_template_of_processor(self) -> Any:
        """A processor may save the template in a file that tokenizers do not read. None if there is none."""
        with suppress(ModelError), self._loading("processor") as transformers:
            settings, _ = transformers.ProcessorMixin.get_processor_dict(self.name, revision=self.revision)
            return settings.get("chat_template")
        return None

    def _load_image_processor(self) -> Any:
        return self._load("AutoImageProcessor", component="image processor")

    def _load_or_use_base(self, load: Callable[["Pretrained"], Any]) -> Any:
        """Call ``load`` on these files. If they are an adapter's and that fails, on its base model's."""
        if self.adapter is None:
            return load(self)
        with suppress(ModelError):
            return load(self)
        return load(self._base_of(self.adapter))

    def _load(self, auto_class: str, component: str, **options: Any) -> Any:
        """Call an Auto class's ``from_pretrained``. ``component`` is what an error calls the result."""
        if self.revision:
            options["revision"] = self.revision
        with self._loading(component) as transformers:
            loader = getattr(transformers, auto_class)
            return loader.from_pretrained(self.name, trust_remote_code=self.trust_remote_code, **options)

    @contextmanager
    def _loading(self, component: str) -> Iterator[Any]:
        """Give the package transformers, and turn its errors on loading into a `ModelError`."""
        with quiet_transformers() as transformers:
            try:
                yield transformers
            except InfometricError:
                raise
            except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
                raise self._loading_error(component, error) from error

    def _loading_error(self, component: str, error: Exception) -> ModelError:
        if "trust_remote_code" in str(error):
            return ModelError(
                f"{self.name} comes with code of its own, which has not been run.",
                remedy=Phrase(
                    "Read it, and if you trust it pass {option}.", option=Option("trust_remote_code", True)
                ),
            )

        path = Path(self.name)
        is_local = self.name.startswith((".", os.sep)) or path.exists()
        if is_local and not path.is_dir():
            return ModelError(
                f"{self.name} is not a model's folder.",
                remedy=Phrase("Name one that save_pretrained() wrote. {other_model}"),
            )

        one_line = " ".join(str(error).split())
        return ModelError(f"The {component} {self.name} cannot be loaded: {one_line[:300]}")


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Give the package transformers, with its warnings off until the context ends.

    Those are about missing weights, which `Pretrained` checks itself. Progress bars show only in a terminal.
    """
    transformers = require("transformers", "hf", "A Hugging Face model")
    hf_logging = transformers.utils.logging
    with ExitStack() as undo:
        undo.callback(hf_logging.set_verbosity, hf_logging.get_verbosity())
        hf_logging.set_verbosity_error()
        if hf_logging.is_progress_bar_enabled() and not os.isatty(_STDERR):
            undo.callback(hf_logging.enable_progress_bar)
            hf_logging.disable_progress_bar()
        yield transformers
