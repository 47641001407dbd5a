"""The simulation refuses, counts and computes what a GPU does. Other tests lean on that."""

import copy
import io

import pytest
import torch
from torch import nn

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("simulation")]


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    here, there = torch.ones(2, 2, device="cuda"), torch.ones(2, 2, device=other)
    for operation in (torch.add, torch.mm, lambda *pair: torch.cat(pair)):
        with pytest.raises(RuntimeError, match="same device"):
            operation(here, there)
    assert (here * torch.tensor(2.0) + there.to(here)).tolist() == [[3, 3], [3, 3]]


def test_each_device_has_its_own_random_state():
    host, first, second = torch.get_rng_state(), *torch.cuda.get_rng_state_all()
    drawn = nn.functional.dropout(torch.rand(9, device="cuda:1"))
    assert torch.equal(torch.get_rng_state(), host)
    assert torch.equal(torch.cuda.get_rng_state(0), first)
    torch.cuda.set_rng_state(second, 1)
    assert torch.equal(nn.functional.dropout(torch.rand(9, device="cuda:1")), drawn)
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(1, device="cuda", generator=torch.Generator())


def test_waits_and_kernels_are_counted(simulation):
    values, before = torch.ones(3, device="cuda"), simulation.kernels_launched()
    with simulation.host_waits() as waits:
        total = values.view(3, 1).sum()
        assert (waits.total(), simulation.kernels_launched() - before) == (0, 1)
        torch.empty(0).cuda()
        total.item(), values.cpu(), values[values > 0], torch.ones(1).cuda()
    assert waits.total() == 4
    assert all(place.startswith("simulated_cuda/test_simulation.py:") for place in waits)


def test_a_histogram_takes_integers():
    values = torch.randint(-2, 10, (50,))
    assert values.cuda().histc(8, 0, 7).tolist() == values.float().histc(8, 0, 7).tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_summed_in_float32(dtype):
    x = torch.randint(-128, 128, (2, 50, 6))  # whose products' sums fit float32 exactly, and no narrower type
    expected, x = (x.mT @ x).float().cuda(), x.to("cuda", dtype)
    assert torch.equal(torch.bmm(x.mT, x, out_dtype=torch.float32), expected)
    assert torch.equal(x.mT @ x, expected.to(dtype))

    total = torch.ones(7, 7, device="cuda")
    corner = total[:6, :6]
    torch.addmm(corner, x[0].T, x[0], out_dtype=torch.float32, alpha=2, out=corner)
    assert torch.equal(total, 1 + 2 * nn.functional.pad(expected[0], (0, 1, 0, 1)))

    with pytest.raises(RuntimeError, match="dtype"):
        corner.addmm_(x[0].T, x[0])
    with pytest.raises(RuntimeError, match="out_dtype"):
        torch.mm(corner, corner, out_dtype=dtype)


def test_memory_is_counted():
    torch.cuda.reset_peak_memory_stats(1)
    before = torch.cuda.memory_allocated(1)
    kept = torch.ones(1000, device="cuda:1")[:500].clone()
    assert torch.cuda.memory_allocated(1) - before == kept.nbytes == 2000
    assert torch.cuda.max_memory_allocated(1) - before == 6000


def test_float64_can_be_refused(simulation):
    values = torch.ones(3, device="cuda")
    with simulation.without_float64():
        for convert in (values.double, lambda: values.to("cpu", torch.float64)):
            with pytest.raises(TypeError, match="float64"):
                convert()
        assert values.cpu().double().to(values).is_cuda
    assert values.double().is_cuda


def test_tensors_can_be_copied_and_stored():
    values = torch.arange(4.0, device="cuda:1")
    torch.save([values, values[2:]], file := io.BytesIO())
    for whole, part in (copy.deepcopy([values, values[2:]]), torch.load(io.BytesIO(file.getvalue()))):
        part.zero_()
        assert (whole.device, whole.tolist(), values.tolist()) == (values.device, [0, 1, 0, 0], [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("build", "node"),
    [
        (lambda: nn.RMSNorm(3), "FusedRmsNorm"),
        (lambda: nn.GRUCell(3, 3), "ThnnFusedGruCell"),
        (lambda: nn.GRUCell(3, 3, bias=False), "ThnnFusedGruCell"),
        (lambda: nn.LSTMCell(3, 3), "ThnnFusedLstmCell"),
    ],
)
def test_fused_operators_agree_with_the_cpu(build, node):
    layer, inputs, found = build().double(), torch.randn(2, 3, dtype=torch.float64), []
    for device in ("cpu", "cuda"):
        start = inputs.to(device).requires_grad_()
        layer.to(device)
        if isinstance(layer, nn.LSTMCell):
            output = layer(start, layer(start))[0]
        else:
            output = layer(start, layer(start)) if isinstance(layer, nn.GRUCell) else layer(start)
        found.append([output, *torch.autograd.grad(output.sin().sum(), [start, *layer.parameters()])])
    assert output.grad_fn.name().startswith(node)
    torch.testing.assert_close(*found, check_device=False)
