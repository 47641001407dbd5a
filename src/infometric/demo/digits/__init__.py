"""The handwritten digits that ship with the package. The README beside them gives their source."""

from importlib.resources import as_file, files

import numpy as np
import torch
from torch import Tensor

CREDIT = "UCI handwritten digits, by E. Alpaydin and C. Kaynak (1998), doi 10.24432/C50P49, CC BY 4.0"
_MAX_PIXEL_VALUE = 16


def load_digits() -> tuple[Tensor, Tensor]:
    """Images ``(1797, 1, 8, 8)`` with values from 0 to 1, and their labels ``(1797,)``."""
    with as_file(files(__name__) / "digits.csv.gz") as path:
        table = torch.from_numpy(np.loadtxt(path, delimiter=",", dtype=np.float32))
    images = table[:, :-1].reshape(-1, 1, 8, 8) / _MAX_PIXEL_VALUE
    labels = table[:, -1].long()
    return images, labels
