"""A PEFT adapter: what it needs of its base model, and putting it on."""

import re
from collections.abc import Iterable
from typing import Any

from infometric.core.extras import require

_HEADS = {
    "CAUSAL_LM": "causal-lm",
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "SEQ_2_SEQ_LM": "seq2seq",
    "QUESTION_ANS": "question-answering",
}
_PREFIX = re.compile(r"base_model\.(model\.)?")
_CLASSIFIER = re.compile(r"(classifier|classifier\.out_proj|classification_head\.out_proj|score)\.weight")


class Adapter:
    """An adapter's folder or name.

    Attributes:
        definition: Its config, the same in every process.
        head: The head that it was trained with, if it says.
        architecture: The class that it was put on, if it says.
        classes: The number of classes, if it brings a classifier.
    """

    def __init__(self, name: str) -> None:
        self._name, self._peft = name, require("peft", "hf", f"The adapter {name}")
        self.config = self._peft.PeftConfig.from_pretrained(name)
        weights = self._peft.load_peft_weights(name, device="cpu")
        self._shapes = {_PREFIX.sub("", key, 1): weight.shape for key, weight in weights.items()}
        self.definition = {
            key: sorted(own) if isinstance(own, set) else own for key, own in self.config.to_dict().items()
        }
        self.head = _HEADS.get(self.config.task_type)
        self.architecture = (self.config.auto_mapping or {}).get("base_model_class")
        self.classes = next((own[0] for key, own in self._shapes.items() if _CLASSIFIER.fullmatch(key)), None)

    def lacking(self, keys: Iterable[str]) -> list[str]:
        """Those weights of the base model that the adapter does not bring."""
        return [key for key in keys if key not in self._shapes]

    def put_on(self, base: Any) -> Any:
        """The adapted model, in which the parameters that were trained are those that require a gradient."""
        for name, module in list(base.named_modules()):
            shape = self._shapes.get(f"{name}.weight") or self._shapes.get(f"{name}.base_layer.weight")
            if shape and module is base.get_input_embeddings() and shape[0] != len(module.weight):
                base.resize_token_embeddings(shape[0], mean_resizing=False)  # tokens were added
        prompts = self.config.is_prompt_learning  # which PEFT refuses to load for training
        model = self._peft.PeftModel.from_pretrained(
            base, self._name, is_trainable=not prompts, torch_device="cpu", strict_adapter_check="error"
        )
        if prompts:
            model.prompt_encoder.requires_grad_()
        return model.eval()
