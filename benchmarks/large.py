"""Time and memory on Llama shapes with random bfloat16 weights, beside a plain checkpointed pass.

Run on Linux, one case a process: python -m benchmarks.large 0.5B margins
"""

import argparse
import re
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.initialization import no_init_weights

import infometric as im
from benchmarks.workloads import LLAMAS, llama_config, now, use_device

TOKENS = {"0.5B": 1024, "7B": 512}  # of a text


def llama(shape, device):
    config = llama_config(shape)
    with torch.device(device), no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.tie_weights()
    pool = (0.02 * torch.randn(2**22)).bfloat16()  # drawing billions of numbers would take minutes
    for weight in (p.detach() for p in model.parameters() if p.ndim == 2):
        for part in weight.view(-1).split(2**21):
            part.copy_(pool[int(torch.randint(2**21, ())) :][: len(part)])
    model.activation_checkpointing_enable()
    return model


def plain(model, texts):
    """Training passes. Each weight's gradient is dropped once it is made, or 7B would not fit."""
    hooks = [
        p.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None)) for p in model.parameters()
    ]
    for tokens in texts:
        model(tokens, labels=tokens).loss.backward()
    for hook in hooks:
        hook.remove()


def measure(work, device):
    """The result of some work, its seconds, and the peak in GiB of the process or of the GPU."""
    Path("/proc/self/clear_refs").write_text("5")
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    start = now()
    result = work()
    seconds = now() - start
    if on_gpu:
        return result, seconds, torch.cuda.max_memory_allocated() / 2**30
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return result, seconds, peak / 2**20


def compare(size, structure, count, device):
    shape = LLAMAS[size]
    length = TOKENS[size]
    model = llama(shape, device)
    texts = torch.randint(shape.words, (count, 1, length), device=device).unbind()

    def ours():
        batches = [{"input_ids": tokens} for tokens in texts]
        info = im.fisher(model, batches, "categorical", structure=structure, estimator=im.Probe(1))
        assert info.relative_error > 0  # reading the error bars is part of the work
        assert "general" not in info.paths.values()
        return info

    info, seconds, peak = measure(ours, device)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fisher.safetensors")
        peak = max(peak, measure(lambda: info.save(path), device)[2])
        megabytes = path.stat().st_size / 1e6
    info = None
    _, plain_seconds, plain_peak = measure(lambda: plain(model, texts), device)
    print(
        f"{size}, {structure}, {count} x {length} tokens: {seconds:.1f} s, {peak:.2f} GiB, a file of "
        f"{megabytes:,.0f} MB. Plain: {plain_seconds:.1f} s, {plain_peak:.2f} GiB. "
        f"{seconds / plain_seconds:.2f} passes."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=TOKENS)
    parser.add_argument("structure", choices=["margins", "diagonal"])
    parser.add_argument("--texts", type=int, default=1)
    parser.add_argument("--device", type=use_device, default="cpu")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    compare(arguments.size, arguments.structure, arguments.texts, arguments.device)
