"""Load a PEFT adapter: find what it needs of its base model, and attach it to that."""

import re
from collections.abc import Iterable
from typing import Any

from infometric.core.errors import ModelError
from infometric.core.extras import require
from infometric.core.layout import abridge

_HEAD_OF_TASK_TYPE = {
    "CAUSAL_LM": "causal-lm",
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "SEQ_2_SEQ_LM": "seq2seq",
    "QUESTION_ANS": "question-answering",
}
_PEFT_PREFIX = re.compile(r"base_model\.(model\.)?")
_CLASSIFIER_WEIGHT = re.compile(
    r"(classifier|classifier\.out_proj|classification_head\.out_proj|score)\.weight"
)


class Adapter:
    """A PEFT adapter, given by its folder or its name on the Hub.

    Attributes:
        config: Its ``PeftConfig``.
        definition: That config as a dict which is the same in every process.
        head: The task that it was trained for, one of `options.HEADS`, if its config says.
        architecture: The name of the class that it was attached to, if its config says.
        num_labels: The number of classes, if its weights include a classifier.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._peft = require("peft", "hf", f"The adapter {name}")
        self.config = self._peft.PeftConfig.from_pretrained(name)
        self.head = _HEAD_OF_TASK_TYPE.get(self.config.task_type)
        self.architecture = (self.config.auto_mapping or {}).get("base_model_class")

        self.definition = self.config.to_dict()
        for key, value in self.definition.items():
            if isinstance(value, set):  # whose order differs between processes
                self.definition[key] = sorted(value)

        # The shapes of its weights, under the base model's names.
        weights = self._peft.load_peft_weights(name, device="cpu")
        self._shapes = {_PEFT_PREFIX.sub("", key, count=1): weight.shape for key, weight in weights.items()}
        classifiers = [shape for key, shape in self._shapes.items() if _CLASSIFIER_WEIGHT.fullmatch(key)]
        self.num_labels = classifiers[0][0] if classifiers else None

    def missing_weights(self, names: Iterable[str]) -> list[str]:
        """Those of the base model's weights ``names`` that the adapter does not supply."""
        return [name for name in names if name not in self._shapes]

    def has_weights_in(self, module_name: str) -> bool:
        """Whether it has weights beneath a module of this name, such as "language_model"."""
        return any(module_name in key.split(".") for key in self._shapes)

    def attach_to(self, base: Any) -> Any:
        """The adapted model. The parameters that were trained are the ones that require a gradient."""
        self._resize_embeddings(base)

        # PEFT refuses to load a learnt prompt for training.
        learns_prompt = self.config.is_prompt_learning
        # With a resized embedding among modules_to_save, PEFT writes it twice, and objects to the second key.
        has_spare_keys = any(".modules_to_save." in key for key in self._shapes)
        model = self._peft.PeftModel.from_pretrained(
            base,
            self._name,
            is_trainable=not learns_prompt,
            torch_device="cpu",
            strict_adapter_check="ignore" if has_spare_keys else "error",
        )
        if has_spare_keys:
            self._check_keys(model)
        if learns_prompt:
            model.prompt_encoder.requires_grad_()
        return model.eval()

    def _check_keys(self, model: Any) -> None:
        """Refuse weights that are not those which ``model`` would save."""
        saved = self._peft.get_peft_model_state_dict(model, save_embedding_layers=True)
        expected = {_PEFT_PREFIX.sub("", key, count=1) for key in saved}
        if differing := sorted(expected ^ self._shapes.keys()):
            raise ModelError(
                f"The weights of {self._name} do not fit its config and base model: {abridge(differing)}.\n"
                "Use the base model that it was trained on."
            )

    def _resize_embeddings(self, base: Any) -> None:
        """Make the base model's vocabulary as large as the adapter's, if tokens were added for training."""
        for name, module in list(base.named_modules()):
            shape = self._shapes.get(f"{name}.weight") or self._shapes.get(f"{name}.base_layer.weight")
            if shape and module is base.get_input_embeddings() and shape[0] != len(module.weight):
                base.resize_token_embeddings(shape[0], mean_resizing=False)
