"""Describe the hardware and software that decide how a model's arithmetic rounds.

In half precision, another order of summation changes the outputs by percents, and a tolerance for that lets
small edits pass. Where two runs have the same platform, a much tighter tolerance applies.
"""

import sys
from typing import Any

import torch
from torch import nn

from infometric.run.identity import digest

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def platform_digest(model: nn.Module, output_device: torch.device) -> str | None:
    """A digest of the devices and libraries that a model runs on; None if they do not fix its rounding."""
    devices = {parameter.device for parameter in model.parameters() if not parameter.is_meta}
    devices.add(output_device)
    descriptions = [_describe_device(device, model) for device in sorted(devices, key=str)]
    if None in descriptions:
        return None
    return digest(descriptions, _library_versions(model))


def _describe_device(device: torch.device, model: nn.Module) -> str | None:
    if device.type == "cpu":
        return _describe_cpu()
    if device.type == "cuda":
        return _describe_gpu(device, model)
    return None


def _describe_cpu() -> str | None:
    get_capabilities = getattr(torch.cpu, "get_capabilities", None)  # older releases of torch lack it
    if get_capabilities is None:
        return None
    mkldnn: Any = torch.backends.mkldnn
    return digest(
        sorted(get_capabilities().items()),
        torch.backends.cpu.get_cpu_capability(),
        torch.get_num_threads(),
        mkldnn.matmul.fp32_precision,
        mkldnn.conv.fp32_precision,
    )


def _describe_gpu(device: torch.device, model: nn.Module) -> str | None:
    # cuDNN chooses a convolution's algorithm by the free memory, or by timing.
    if torch.backends.cudnn.benchmark or any(isinstance(module, _CONVOLUTIONS) for module in model.modules()):
        return None
    properties = torch.cuda.get_device_properties(device)
    return digest(
        properties.name,
        properties.multi_processor_count,  # which differs between partitions of one GPU
        torch.version.cuda,
        torch.backends.cuda.matmul.fp32_precision,
    )


def _library_versions(model: nn.Module) -> list[str]:
    """The versions of torch and of the packages that define the model's layers, such as transformers."""
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
    versions = {getattr(sys.modules.get(package), "__version__", None) for package in packages | {"torch"}}
    return sorted(str(version) for version in versions if version is not None)
