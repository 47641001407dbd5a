"""One model's folder. It keeps each step's result, so a run that is cut off goes on where it was."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from benchmarks.quantization import texts

THREADS = os.environ.get("OMP_NUM_THREADS", str(os.cpu_count()))


def run(*command, **options):
    """Run a program to its end. If it fails, exit with the end of its output."""
    arguments = list(map(str, command))
    result = subprocess.run(arguments, capture_output=True, text=True, errors="replace", **options)
    if result.returncode:
        sys.exit(f"{' '.join(arguments)}\n{result.stderr[-4000:]}")
    return result


def timed(compute, *arguments):
    """The dictionary that ``compute`` returns, with the time of the programs that it ran."""

    def cpu_time():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start = time.monotonic()
    cpu_start = cpu_time()
    result = compute(*arguments)
    return result | {"seconds": time.monotonic() - start, "cpu_seconds": cpu_time() - cpu_start}


def size_of(path):
    """The bytes of a GGUF file, or of all the files in a folder."""
    files = path.iterdir() if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)


class Workspace:
    def __init__(self, model, root, converter):
        self.model = model
        self.converter = converter
        self.folder = root.resolve() / f"{Path(model).name}-wikipedia"
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)

    def file(self, name, write):
        """The path of a file, which ``write(path)`` makes unless an earlier run has."""
        path = self.folder / name
        with FileLock(self.folder / "locks" / name):
            if not path.exists():
                partial = path.with_name(f"partial-{name}")
                write(partial)
                partial.rename(path)
        return path

    def cached(self, key, compute):
        """The result of ``compute()``, which runs unless an earlier run has stored it under this key."""
        self.file(f"{key}.json", lambda path: path.write_text(json.dumps(compute(), indent=1)))
        return self.stored(key)

    def stored(self, key):
        path = self.folder / f"{key}.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def discard(self, prefix):
        for path in self.folder.glob(f"{prefix}*"):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def text(self, name, documents):
        return self.file(name, lambda path: path.write_text("\n\n".join(documents()), "utf-8"))

    def calibration_text(self):
        return self.text("seen.txt", texts.calibration)

    def held_out_text(self, kind):
        return self.text(f"unseen-{kind}.txt", texts.HELD_OUT[kind])

    def gguf(self):
        return self.file("f16.gguf", self.convert)

    def convert(self, output):
        if not self.converter:
            sys.exit("Name llama.cpp's convert_hf_to_gguf.py with --converter.")
        from huggingface_hub import snapshot_download
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        with TemporaryDirectory(dir=self.folder) as source:
            if AutoConfig.from_pretrained(self.model).model_type == "gpt2":
                # Saving anew drops the checkpoint's attention masks, which the converter refuses.
                AutoModelForCausalLM.from_pretrained(self.model).save_pretrained(source)
                AutoTokenizer.from_pretrained(self.model).save_pretrained(source)
            elif Path(self.model).is_dir():
                source = self.model
            else:
                patterns = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
                source = snapshot_download(self.model, allow_patterns=patterns, ignore_patterns="*/*")
            run(sys.executable, self.converter, source, "--outtype", "f16", "--outfile", output)
