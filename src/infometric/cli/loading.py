"""Load MODEL, which is a Hugging Face model or a function in a script, and select its device."""

import torch

from infometric.cli.messages import prints_to_stderr
from infometric.cli.scripts import load_script
from infometric.data.opening import Data
from infometric.hf.loading import load_workload
from infometric.hf.options import DataOptions, ModelOptions
from infometric.hf.placement import choose_device
from infometric.hf.workload import Workload


def select_device(name: str) -> torch.device:
    """The device that --device means. A GPU also becomes the process's current one, as NCCL needs."""
    device = choose_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def load_model(model_options: ModelOptions, data_options: DataOptions, data: Data) -> Workload:
    """Load MODEL, and prepare the opened DATA for it. The `Workload` holds both."""
    load = load_script if model_options.is_script else load_workload
    with prints_to_stderr():
        return load(model_options, data_options, data)
