"""auto-round's GGUF file, without tuning (``iters=0``), as it recommends for all but its 3-bit types."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from auto_round import AutoRound
from transformers import AutoTokenizer

from benchmarks.quantization.texts import LENGTH, WINDOWS, token_windows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("preset")
    options = parser.parse_args()

    windows = token_windows(AutoTokenizer.from_pretrained(options.model), options.text)
    quantizer = AutoRound(
        options.model,
        scheme=f"GGUF:{options.preset}",
        iters=0,
        dataset=list(windows.split(1)),
        nsamples=WINDOWS,
        seqlen=LENGTH,
        batch_size=1,
        device_map="cpu",
        amp=False,  # half precision is slow on many CPUs
    )
    with TemporaryDirectory(dir=options.output.parent) as folder:
        quantizer.quantize_and_save(folder, format=f"gguf:{options.preset.lower()}")
        (written,) = Path(folder).rglob("*.gguf")
        written.rename(options.output)


if __name__ == "__main__":
    main()
