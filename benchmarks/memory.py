"""Peak memory for all of distilgpt2 with the default estimator.

Run on Linux: python -m benchmarks.memory
"""

import resource

import torch
from transformers import AutoModelForCausalLM

import infometric as im

if __name__ == "__main__":
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    info = im.fisher(model, torch.randint(model.config.vocab_size, (24, 128)), "categorical", batch_size=8)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{info!r}, relative error {info.relative_error:.1%}, paths {sorted(set(info.paths.values()))}")
    print(f"Peak resident memory of the whole process: {peak / 1e9:.2f} GB")
