"""The KL per token from the original model to a quantized one, on held-out text."""

import re

from benchmarks.quantization.texts import LENGTH, WINDOWS, token_windows
from benchmarks.quantization.workspace import THREADS, run, size_of


def measure(workspace, path, kind):
    """The KL, its standard error and the size of any GGUF file or folder."""
    figures = (judge_folder if path.is_dir() else judge_gguf)(workspace, path, kind)
    return figures | {"size": size_of(path)}


def judge(workspace, path, kind):
    """The same, computed only once, for a model in the workspace."""
    return workspace.cached(f"{path.name}-on-{kind}", lambda: measure(workspace, path, kind))


def run_llama(program, model, text, windows, *options):
    sizes = ("-c", LENGTH, "-b", LENGTH, "--chunks", windows, "-t", THREADS)
    result = run(program, "-m", model, "-f", text, *sizes, *options)
    return result.stdout + result.stderr


def judge_gguf(workspace, path, kind, windows=WINDOWS):
    """Ask llama-perplexity, which scores the second half of each window."""
    text = workspace.held_out_text(kind)

    def perplexity(model, logits, *options):
        return run_llama("llama-perplexity", model, text, windows, "--kl-divergence-base", logits, *options)

    logits = workspace.file(f"logits-{kind}-{windows}.bin", lambda file: perplexity(workspace.gguf(), file))
    log = perplexity(path, logits, "--kl-divergence")
    kl, stderr = re.search(r"Mean +KLD: +(\S+) +\S +(\S+)", log).groups()
    return {"kl": float(kl), "stderr": float(stderr)}


def judge_folder(workspace, path, kind):
    """Load the folder with transformers in float32, and score every token. The error is over windows."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    windows = token_windows(AutoTokenizer.from_pretrained(workspace.model), workspace.held_out_text(kind))

    @torch.no_grad()
    def log_probs(name):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for window in windows:
            yield model(window[None], use_cache=False).logits[0].log_softmax(-1)

    def save_originals(file):
        torch.save(list(log_probs(workspace.model)), file)

    originals = torch.load(workspace.file(f"log-probs-{kind}.pt", save_originals), mmap=True)
    pairs = zip(originals, log_probs(path), strict=True)
    kl = torch.stack([(p.exp() * (p - q)).sum(-1).mean() for p, q in pairs])
    return {"kl": kl.mean().item(), "stderr": kl.std().item() / len(kl) ** 0.5}
