"""The ways to quantize a model. Each writes into the workspace, and returns a summary with its "output"."""

import json
import os
import sys

from benchmarks.quantization import stock
from benchmarks.quantization.judges import judge
from benchmarks.quantization.texts import LENGTH, WINDOWS
from benchmarks.quantization.workspace import run

DAMPINGS = (0.01, 0.1)  # of GPTQ, as shares of the Hessian's mean diagonal


def is_scheme(size):
    """Whether a size is a compressed-tensors scheme, as "W4A16" is, and not a preset of llama.cpp."""
    return size.startswith("W")


def infometric(workspace, size, name, *arguments, env=None):
    data = (workspace.calibration_text(), "--pack", "--max-length", LENGTH, "--max-examples", WINDOWS)
    if is_scheme(size):
        target = ("--scheme", size, "-o", workspace.folder / f"{name}-{size}")
    else:
        target = ("--gguf", workspace.gguf(), "--like", size, "-o", workspace.folder / f"{name}-{size}.gguf")
    command = (sys.executable, "-m", "infometric", "quantize", workspace.model, *data, *target)
    return json.loads(run(*command, *arguments, "--json", env=env).stdout) | {"output": str(target[-1])}


def ours(workspace, size, options):
    return infometric(workspace, size, "ours")


def earlier(workspace, size, options):
    """The release whose source is in ``options.earlier``. Its first run saves the Fisher for the others."""
    fisher = workspace.folder / "earlier-fisher.safetensors"
    flag = "--fisher" if fisher.exists() else "--save-fisher"
    env = os.environ | {"PYTHONPATH": str(options.earlier)}
    return infometric(workspace, size, "earlier", flag, fisher, env=env)


def peer(workspace, options, script, name, *arguments):
    def write(path):
        module = f"benchmarks.quantization.peers.{script}"
        run(options.peers, "-m", module, workspace.model, workspace.calibration_text(), path, *arguments)

    return workspace.file(name, write)


def auto_round(workspace, size, options):
    return {"output": str(peer(workspace, options, "auto_round", f"auto-round-{size}.gguf", size))}


def gptq(workspace, size, options):
    """Choose the damping by the held-out text itself, which favours GPTQ."""
    folders = {
        damping: peer(workspace, options, "gptq", f"gptq-{size}-{damping}", size, damping)
        for damping in DAMPINGS
    }
    best = min(folders, key=lambda damping: judge(workspace, folders[damping], "wikipedia")["kl"])
    return {"output": str(folders[best]), "settings": f"damping {best}"}


GGUF_METHODS = {
    "preset": lambda workspace, size, options: stock.preset(workspace, size),
    "stock": lambda workspace, size, options: stock.best_recipe(workspace, size),
    "earlier": earlier,
    "auto-round": auto_round,
    "ours": ours,
}
FOLDER_METHODS = {"gptq": gptq, "ours": ours}
