"""The blocks that we write, against the decoder of the gguf package and the rounding of llama-quantize."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch

from infometric.quantization.formats.gguf.blocks import GRIDS, read_units, write_blocks
from infometric.quantization.grid import Rounded
from infometric.quantization.rounding import Piece, round_tensor

ROWS = 16
COLUMNS = 512


def decode(data, kind):
    return torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))


def round_plainly(weight, data, kind):
    """Our blocks for a matrix, with the units of those in ``data``."""
    piece = Piece(weight[None], torch.ones(1, COLUMNS), read_units(data[None], kind))
    rounded = round_tensor((1, ROWS, COLUMNS), GRIDS[kind], lambda *_: piece, None)
    return write_blocks(data[None], kind, rounded)[0], rounded.values(GRIDS[kind])[0]


@pytest.mark.parametrize("kind", GRIDS)
def test_any_codes_scales_and_offsets_are_decoded_as_written(kind):
    grid = GRIDS[kind]
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    floats = np.random.default_rng(0).normal(size=(ROWS, COLUMNS // block_weights * block_bytes // 2))
    data = floats.astype(np.float16).view(np.uint8)  # so the units are finite, wherever they lie
    units = read_units(data, kind)
    shape = (ROWS, COLUMNS // grid.group_size)

    def draw(storage, index):
        if isinstance(storage, range):
            return torch.randint(storage.start, storage.stop, shape) * units[..., index]
        return torch.zeros(shape) if storage is None else torch.randn(shape).to(storage).float()

    codes = torch.randint(len(grid.levels), (ROWS, COLUMNS), dtype=torch.uint8)
    rounded = Rounded(codes, draw(grid.scales, 0), draw(grid.offsets, 1))
    torch.testing.assert_close(decode(write_blocks(data, kind, rounded), kind), rounded.values(grid))


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A matrix whose first rows are awkward, and llama-quantize's blocks of it in each type."""
    if not shutil.which("llama-quantize"):
        pytest.skip("needs llama.cpp")
    weight = 0.05 * torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    weight[1, :40] = 0
    weight[2, ::100] = 3000
    weight[3] = weight[3].abs() + 1
    weight[4] = -0.5
    weight[5] *= 1e-7

    folder = tmp_path_factory.mktemp("blocks")
    names = {kind: f"blk.{number}.ffn_up.weight" for number, kind in enumerate(GRIDS)}
    writer = gguf.GGUFWriter(folder / "f32.gguf", "gpt2")
    writer.add_layer_norm_eps(1e-5)
    for key in ("block_count", "context_length", "embedding_length", "attention.head_count"):
        writer.add_uint32(f"gpt2.{key}", len(names))
    for name in names.values():
        writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    options = [word for kind, name in names.items() for word in ("--tensor-type", f"{name}={kind}")]
    line = ["llama-quantize", *options, "f32.gguf", "out.gguf", "Q8_0", "1"]
    subprocess.run(line, cwd=folder, check=True, capture_output=True)
    tensors = gguf.GGUFReader(folder / "out.gguf").tensors
    return weight, {tensor.tensor_type.name: np.array(tensor.data) for tensor in tensors}


@pytest.mark.parametrize("kind", GRIDS)
def test_plain_rounding_is_no_worse_than_that_of_llama_quantize(stock, kind):
    weight, blocks = stock
    data, values = round_plainly(weight, blocks[kind], kind)
    torch.testing.assert_close(decode(data, kind), values)

    ours = (values - weight).square().sum(1)
    theirs = (decode(blocks[kind], kind) - weight).square().sum(1)
    assert ours[6:].sum() <= theirs[6:].sum()
    assert (ours[:6] <= 1.5 * theirs[:6] + 1e-6 * weight[:6].square().sum(1)).all(), ours / theirs
