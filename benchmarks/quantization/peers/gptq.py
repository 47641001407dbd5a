"""llm-compressor's GPTQ with its defaults: symmetric, columns by falling diagonal, the head left alone."""

import argparse
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.quantization.texts import LENGTH, WINDOWS, token_windows


def group_size(model):
    widths = [module.in_features for module in model.modules() if isinstance(module, torch.nn.Linear)]
    return next(size for size in (128, 64, 32) if all(width % size == 0 for width in widths))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("output")
    parser.add_argument("scheme")
    parser.add_argument("damping", type=float)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model)
    stored_dtype = model.dtype
    windows = token_windows(tokenizer, options.text)
    scheme = preset_name_to_scheme(options.scheme, ["Linear"])
    scheme.weights.group_size = group_size(model)
    oneshot(
        model=model.float(),  # half precision is slow on many CPUs
        tokenizer=tokenizer,
        dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": torch.ones_like(windows)}),
        recipe=GPTQModifier(
            config_groups={"all": scheme}, ignore=["lm_head"], dampening_frac=options.damping
        ),
        max_seq_length=LENGTH,
        num_calibration_samples=WINDOWS,
    )
    model.to(stored_dtype).save_pretrained(options.output, save_compressed=True)
    tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
