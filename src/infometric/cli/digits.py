"""The handwritten digits that ship with the package."""

import gzip
from importlib.resources import files

import numpy as np
import torch
from torch import Tensor

CREDIT = "UCI handwritten digits, by E. Alpaydin and C. Kaynak (1998), doi 10.24432/C50P49, CC BY 4.0"


def load_digits() -> tuple[Tensor, Tensor]:
    """Images ``(1797, 1, 8, 8)`` with values from 0 to 1, and their labels."""
    text = gzip.decompress(files("infometric").joinpath("data/digits.csv.gz").read_bytes()).decode()
    table = torch.from_numpy(np.loadtxt(text.splitlines(), delimiter=",", dtype=np.float32))
    return table[:, :-1].reshape(-1, 1, 8, 8) / 16, table[:, -1].long()
