"""The work behind ``infometric merge``."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import infometric as im
from infometric.cli.messages import say
from infometric.loaders.pretrained import Pretrained, quiet_transformers


def merge_into(
    folder: Path,
    names: Sequence[str],
    files: Sequence[str],
    weights: Sequence[float] | None,
    *,
    damping: float,
    head: str | None,
    trust_remote_code: bool,
) -> None:
    """Merge the models, and make ``folder`` appear whole or not at all."""
    infos = [im.load(file) for file in files]
    _check_order(names, files, infos)
    sources = [Pretrained(name, trust_remote_code) for name in names]
    models, heads = zip(*(source.model(head, "auto") for source in sources), strict=True)
    _check_alike(names, models)
    model = models[0]
    model.load_state_dict(
        im.merge([own.state_dict() for own in models], infos, weights=weights, damping=damping)
    )
    if plain := [name for name, _ in model.named_parameters() if name not in infos[0].layout.shapes]:
        say(f"{len(plain)} parameters, such as {plain[0]}, have no Fisher and get the plain average.")
    target = folder.resolve()
    with tempfile.TemporaryDirectory(prefix=".partial", dir=target.parent) as scratch:
        staged = Path(scratch, "merged")
        with quiet_transformers():
            model.save_pretrained(staged)
        try:
            images = heads[0] == "image-classification"
            (sources[0].image_processor() if images else sources[0].tokenizer()).save_pretrained(staged)
        except im.ModelError as error:
            say(f"The folder gets the model alone. {error}")
        staged.replace(target)


def _check_order(names: Sequence[str], files: Sequence[str], infos: Sequence[im.Metric]) -> None:
    for name, file, info in zip(names, files, infos, strict=True):
        if (own := info.provenance.settings.get("model")) != name and own in names:
            raise im.ArgumentError(
                f"{file} was computed for {own}, not {name}.\nPut each file after its own model."
            )


def _check_alike(names: Sequence[str], models: Sequence[Any]) -> None:
    first = {key: value.shape for key, value in models[0].state_dict().items()}
    for name, model in zip(names[1:], models[1:], strict=True):
        own = {key: value.shape for key, value in model.state_dict().items()}
        if odd := [key for key in first | own if first.get(key) != own.get(key)]:
            raise im.ShapeError(
                f"{name} and {names[0]} differ in {odd[0]}.\nMerge models of one architecture."
            )
        if model.config.id2label != models[0].config.id2label:
            say(f"{name} and {names[0]} name their classes differently. The first model's names are kept.")
