"""Quantize models in several ways, and print each result's KL on held-out text.

Run from the repository's root, with llama.cpp on PATH:

    python -m benchmarks.quantization MODEL --converter llama.cpp/convert_hf_to_gguf.py

Every method sees the same 16 windows of 512 tokens of Wikipedia, and the judge 16 windows of other text.
The tables show all figures in the folder, whichever run made them.
"""

import argparse
import json
from functools import partial
from pathlib import Path

from benchmarks.quantization import tables
from benchmarks.quantization.judges import judge, measure
from benchmarks.quantization.methods import FOLDER_METHODS, GGUF_METHODS, is_scheme
from benchmarks.quantization.texts import HELD_OUT
from benchmarks.quantization.workspace import Workspace, timed

NEEDS = {"earlier": "earlier", "auto-round": "peers", "gptq": "peers"}  # the option that a method needs


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL")
    add("--sizes", nargs="+", default=["Q3_K_M", "Q4_K_M", "W4A16"], help="presets and schemes")
    add("--methods", nargs="*", choices=GGUF_METHODS | FOLDER_METHODS, help="default: all that can run")
    add("--held-out", nargs="+", choices=HELD_OUT, default=["wikipedia"], help="the texts to judge on")
    add("--rerun", action="store_true", help="discard our results for these models and sizes first")
    add("--judge", type=Path, metavar="PATH", help="only judge this GGUF file or folder")
    add("--converter", type=Path, metavar="PATH", help="llama.cpp's convert_hf_to_gguf.py")
    add("--earlier", type=Path, metavar="SRC", help="the src folder of an earlier release")
    add("--peers", metavar="PYTHON", help="an interpreter with peers/requirements.txt installed")
    add("--folder", type=Path, default="build/quantization", help="where results are kept")
    options = parser.parse_args()

    missing = {method: option for method, option in NEEDS.items() if not getattr(options, option)}
    if options.methods is None:
        options.methods = (GGUF_METHODS | FOLDER_METHODS).keys() - missing.keys()
    for method in missing.keys() & options.methods:
        parser.error(f"the method {method} needs --{missing[method]}")
    return options


def compare(workspace, size, options):
    if options.rerun:
        workspace.discard(f"ours-{size}")
    methods = FOLDER_METHODS if is_scheme(size) else GGUF_METHODS
    for name, method in methods.items():
        if name in options.methods:
            summary = workspace.cached(f"{name}-{size}", partial(timed, method, workspace, size, options))
            for kind in options.held_out:
                judge(workspace, Path(summary["output"]), kind)


def main():
    options = parse_options()
    workspaces = [Workspace(model, options.folder, options.converter) for model in options.models]
    if options.judge:
        for kind in options.held_out:
            print(json.dumps({"text": kind} | measure(workspaces[0], options.judge, kind)), flush=True)
        return

    cases = [(workspace, size) for workspace in workspaces for size in options.sizes]
    for workspace, size in cases:
        compare(workspace, size, options)
    for kind in options.held_out:
        print(f"KL per token on {kind}:\n")
        tables.print_table([tables.gguf_row(*case, kind) for case in cases if not is_scheme(case[1])])
        tables.print_table([tables.folder_row(*case, kind) for case in cases if is_scheme(case[1])])


if __name__ == "__main__":
    main()
