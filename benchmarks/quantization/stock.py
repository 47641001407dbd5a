"""llama.cpp's own files: a preset with llama-imatrix, and any type for the embedding."""

import re
from functools import cache

from benchmarks.quantization.judges import judge, judge_gguf, run_llama
from benchmarks.quantization.texts import WINDOWS
from benchmarks.quantization.workspace import THREADS, run

PRESETS = ("Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0")
EMBEDDINGS = ("Q8_0", "Q6_K", "Q5_K", "Q4_K", "IQ4_XS", "Q3_K")
# The types with blocks of 32 weights, which matter where rows are no multiple of 256.
SMALL_BLOCK_TYPES = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "IQ4_NL")

RANKING_WINDOWS = 3
RANKING_MARGIN = 1.05  # a recipe this close to the leader is judged in full too


def arguments(workspace, recipe):
    """The options and the input of llama-quantize, for a recipe such as ``("Q5_K_M", "Q4_K")``."""
    embedding = ("--token-embedding-type", recipe[1]) if len(recipe) > 1 else ()
    return (*embedding, workspace.gguf())


def candidates(workspace, limit):
    """The preset ``limit``, and for each type of embedding the largest preset that fits the same size."""

    @cache
    def dry_run(*recipe):
        return run("llama-quantize", "--dry-run", *arguments(workspace, recipe), recipe[0]).stderr

    def size(*recipe):
        return float(re.search(r"quant size += +(\S+)", dry_run(*recipe))[1])

    width = int(re.search(r"token_embd\.weight +- \[ *(\d+)", dry_run(limit))[1])
    if width % 256:
        families, embeddings = (PRESETS, SMALL_BLOCK_TYPES), SMALL_BLOCK_TYPES
    else:
        families, embeddings = (PRESETS,), EMBEDDINGS

    recipes = [(limit,)]
    for presets in families:
        taken = {limit}
        for embedding in embeddings:
            fitting = [preset for preset in presets if size(preset, embedding) <= size(limit)]
            largest = max(fitting, key=lambda preset: size(preset, embedding), default=limit)
            if largest not in taken:  # else the same preset fits with a wider embedding
                taken.add(largest)
                recipes.append((largest, embedding))
    return recipes


def name(recipe):
    return "stock-" + "-".join(recipe)


def quantized(workspace, recipe):
    def write_imatrix(path):
        text = workspace.calibration_text()
        run_llama("llama-imatrix", workspace.gguf(), text, WINDOWS, "-o", path, "--no-ppl")

    def write_model(path):
        imatrix = workspace.file("imatrix.gguf", write_imatrix)
        run("llama-quantize", "--imatrix", imatrix, *arguments(workspace, recipe), path, recipe[0], THREADS)

    return workspace.file(f"{name(recipe)}.gguf", write_model)


def preset(workspace, limit):
    return {"output": str(quantized(workspace, (limit,)))}


def best_recipe(workspace, limit):
    """Choose by the held-out text itself, which favours llama.cpp."""

    def rough_kl(recipe):
        path = quantized(workspace, recipe)
        key = f"{name(recipe)}-ranked"
        return workspace.cached(key, lambda: judge_gguf(workspace, path, "wikipedia", RANKING_WINDOWS))["kl"]

    def kl(recipe):
        return judge(workspace, quantized(workspace, recipe), "wikipedia")["kl"]

    ranking = {recipe: rough_kl(recipe) for recipe in candidates(workspace, limit)}
    finalists = [recipe for recipe in ranking if ranking[recipe] <= RANKING_MARGIN * min(ranking.values())]
    best = min(finalists, key=kl)
    return {"output": str(quantized(workspace, best)), "settings": ", embedding ".join(best)}
