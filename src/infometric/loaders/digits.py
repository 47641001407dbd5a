"""The handwritten digits that ship with the package."""

import gzip
from importlib.resources import files

import numpy as np
import torch
from torch import Tensor

CREDIT = "Optical Recognition of Handwritten Digits, by E. Alpaydin (UCI Machine Learning Repository)"


def load_digits() -> tuple[Tensor, Tensor]:
    """Images ``(1797, 1, 8, 8)`` with values from 0 to 1, and their labels."""
    text = gzip.decompress(files("infometric").joinpath("data/digits.csv.gz").read_bytes()).decode()
    table = torch.from_numpy(np.loadtxt(text.splitlines(), delimiter=",", dtype=np.float32))
    return table[:, :-1].reshape(-1, 1, 8, 8) / 16, table[:, -1].long()
