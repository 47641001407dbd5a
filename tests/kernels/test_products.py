"""The kernels for powers and margins, against gradients that are written out in float64."""

from itertools import product

import pytest
import torch

from infometric.engine.kernels.operands import Lookup, Operands

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture
def device(triton_device):
    return triton_device


@pytest.fixture
def kernels(device):
    from infometric.engine.kernels import products

    return products


def plain(device, dtype, sizes=(2, 3, 1, 70), height=144, width=80):
    directions, *others = sizes
    rows = torch.randn(*sizes, height, device=device).to(dtype)
    columns = torch.randn(1, *others, width, device=device).to(dtype)
    return Operands(rows, columns.expand(directions, -1, -1, -1, -1))


def strided(device, dtype):
    """Two matrices of odd sizes. One factor has its features first, and the other starts off its storage."""
    rows = torch.randn(2, 7, 5, 2, 2, device=device).to(dtype).permute(3, 4, 0, 2, 1)
    columns = torch.randn(2, 2, 2, 5, 150, device=device).to(dtype)[..., 1:132]
    return Operands(rows, columns)


def routed(device, dtype):
    """Three experts, one of them idle, and rows before and after these examples' that must be ignored."""
    offsets = torch.tensor([[2, 2, 70], [70, 70, 70], [73, 74, 80]], device=device)
    rows, columns = (torch.randn(k, 1, 1, 85, n, device=device).to(dtype) for k, n in [(2, 32), (1, 20)])
    return Operands(rows.expand(2, 2, 3, -1, -1), columns.expand(2, 2, 3, -1, -1), offsets)


def tied(device, dtype):
    operands = plain(device, dtype, (2, 2, 1, 9), height=131, width=24)
    slots = torch.full((2, 131), -1, dtype=torch.int32, device=device)
    slots[0, [0, 130, 64]] = slots.new_tensor([3, 0, 1])
    slots[1, 130] = 2
    lookup = Lookup(torch.randn(2, 2, 4, 24, device=device), slots)
    return Operands(operands.rows, operands.columns, None, lookup, torch.rand(2, 2, device=device).T)


def gradients(operands):
    """``(K, B, G, height, width)`` in float64, one gradient at a time."""
    rows, columns = operands.rows.double().cpu(), operands.columns.double().cpu()
    result = torch.zeros(*rows.shape[:2], *operands.shape, dtype=torch.float64)
    for k, b, g in product(*map(range, rows.shape[:3])):
        own = slice(None) if operands.offsets is None else slice(*operands.offsets[g, b : b + 2].tolist())
        result[k, b, g] = rows[k, b, g, own].T @ columns[k, b, g, own]
        if operands.scales is not None:
            result[k, b, g] *= operands.scales[k, b].item()
        for row, slot in enumerate(operands.lookup.slots[b].tolist() if operands.lookup else []):
            if slot >= 0:
                result[k, b, g, row] += operands.lookup.values[k, b, slot].cpu()
    return result


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.shape == expected.shape
    assert (actual.cpu() - expected).abs().max() <= tolerance * expected.abs().max()


def check_powers(kernels, operands, error, scale=0.25, tolerance=2e-5):
    square = (scale * gradients(operands).flatten(2)).square()
    noise = torch.rand(square.shape[:2]) * torch.arange(len(square), 0, -1)[:, None]
    before = torch.rand(2, square.shape[2])
    squares, fourths = before.to(operands.rows.device, copy=True)

    weights = noise.to(squares) if error == "dataset" else None
    sums, dithers = ([squares, fourths], [0.5, -0.25]) if error else ([squares], [0.5])
    traces = kernels.add_powers(operands, scale, weights, sums, dithers)
    assert_close(squares, 1.5 * before[0] + square.sum((0, 1)), tolerance)
    if error is None:
        assert traces is None
        return

    fourth = square.sum(0).square() if error == "population" else (noise[..., None] * square.square()).sum(0)
    assert_close(fourths, 0.75 * before[1] + fourth.sum(0), tolerance)
    assert_close(traces, square.sum(2), tolerance)


def check_margins(kernels, operands, tolerance=2e-5):
    square = gradients(operands).square()
    rows, columns = kernels.margins(operands)
    assert_close(rows, square.sum(4), tolerance)
    assert_close(columns, square.sum(3), tolerance)


@pytest.mark.parametrize("form", [plain, strided, routed, tied])
@pytest.mark.parametrize(("dtype", "error"), list(zip(DTYPES, ["dataset", "population", None], strict=True)))
def test_powers_and_margins_are_those_of_the_written_out_gradients(kernels, device, form, dtype, error):
    operands = form(device, dtype)
    check_powers(kernels, operands, error)
    check_margins(kernels, operands)


@pytest.mark.parametrize("error", ["dataset", "population", None])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_has_each_kind_of_error_bars(kernels, device, dtype, error):
    check_powers(kernels, plain(device, dtype, (3, 2, 1, 5), 16, 16), error)


def test_bands_of_tiles_cover_a_tall_matrix(kernels, device):
    operands = plain(device, torch.float16, (1, 1, 1, 3), height=9 * 128 + 5, width=130)
    check_powers(kernels, operands, "dataset")
    check_margins(kernels, operands)


@pytest.mark.parametrize("error", ["population", None])
def test_a_small_matrix_shares_out_its_examples(kernels, device, monkeypatch, error):
    monkeypatch.setattr(kernels, "_MIN_STEPS", 2)  # for 3 shares of 5 examples
    check_powers(kernels, plain(device, torch.float16, (2, 5, 2, 40), 16, 16), error)


@pytest.mark.parametrize("form", [routed, tied])
def test_margins_take_few_examples_at_a_time_if_their_partial_sums_are_large(
    kernels, device, monkeypatch, form
):
    monkeypatch.setattr(kernels, "tile_size", lambda device: 1)
    check_margins(kernels, form(device, torch.float16))


@pytest.mark.parametrize(("form", "span"), [(routed, slice(640, 1920)), (tied, slice(64 * 24, 131 * 24))])
def test_a_span_of_the_operands_has_that_span_of_the_gradients(device, form, span):
    operands = form(device, torch.float32)
    assert_close(
        gradients(operands.narrow(span)).flatten(2), gradients(operands).flatten(2)[..., span], 1e-12
    )


def test_float16_factors_may_have_a_product_beyond_float16(kernels, device):
    operands = plain(device, torch.float16, (1, 2, 1, 5), 16, 16)
    check_powers(kernels, Operands(1e4 * operands.rows, 1e4 * operands.columns), "dataset", scale=2.0**-20)


def test_the_scale_keeps_tiny_fourth_powers_in_range(kernels, device):
    operands = plain(device, torch.bfloat16, (1, 2, 1, 5), 16, 16)
    check_powers(kernels, Operands(1e-20 * operands.rows, operands.columns), "dataset", scale=2.0**70)


def test_tf32_is_used_if_torch_is_set_to_and_has_no_bias(kernels, device, tf32):
    operands = plain(device, torch.float32, (1, 1, 1, 40), 64, 64)
    check_powers(kernels, operands, "dataset", tolerance=3e-3)

    ratios = kernels.margins(operands)[0].cpu() / gradients(operands).square().sum(4)
    assert ratios.std() > 1e-5  # float32 would be closer
    assert abs(ratios.mean() - 1) < 2e-4  # truncated factors would make it 1.4e-3


def test_rounding_to_tf32_keeps_a_gpus_nan(kernels, device, tf32):
    operands = plain(device, torch.float32, (1, 1, 1, 3), 16, 16)
    operands.rows.view(torch.int32)[..., 1, 5] = 0x7FFFFFFF
    assert kernels.margins(operands)[0].isnan().nonzero()[:, 3].tolist() == [5]


def test_offsets_beyond_32_bits(kernels, device):
    """Each axis in turn reaches past element 2**31. On the CPU, untouched pages take no memory."""
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < 5 * 2**30:
        pytest.skip("needs 4 GiB")
    storage = torch.empty(2**31 + 2**12, dtype=torch.float16, device=device)
    small = plain(device, torch.float16, (3, 3, 1, 3), 16, 16)
    for axis in (0, 1, 3):
        strides = list(small.rows.stride())
        strides[axis] = 2**30
        rows = storage.as_strided(small.rows.shape, strides).copy_(small.rows)
        check_margins(kernels, Operands(rows, small.columns))
