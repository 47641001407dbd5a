"""The architecture page's additions, made to a copy of the source, do what it says."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.processes import ENVIRONMENT, ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text("utf-8")
RULE = """
from tests.zoo import Net
model = Net(lambda m, x: m.b.maximum(m.fc(x).maximum(m.a)), fc=torch.nn.Linear(4, 3), a=(3,), b=())
info = im.fisher(model.double(), inputs, "categorical", estimator=im.Exact())
assert info.paths["a"] == info.paths["b"] == "elementwise"
assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-12
"""
STRUCTURE = """
from infometric.cli import main
model = torch.nn.Linear(4, 3, bias=False).double()
parts = [im.fisher(model, x, "categorical", structure="uniform") for x in inputs.split(6)]
im.combine(parts).save("uniform.safetensors")
expected = oracle.fisher(model, inputs).diagonal().mean() * torch.eye(12)
assert oracle.distance(im.load("uniform.safetensors").to_dense(), expected) < 1e-6
optimizer = im.optim.NaturalGradient(model, "categorical", structure="uniform")
model(inputs).sum().backward()
optimizer.observe(inputs)
optimizer.step()
assert optimizer.metric.structure == "uniform"
options = {option.name: option for option in main.commands["fisher"].params}
assert "uniform" in options["structure"].help
"""


def apply(diff, source):
    """Lines go below their line of context, or else at the end of the file."""
    changes = re.findall(r"^--- (.*)\n(?: (.*\n))?((?:\+.*\n)+)", diff, re.M)
    for name, context, added in changes:
        path, lines = source / name, re.sub(r"^\+", "", added, flags=re.M)
        text = path.read_text("utf-8") if path.exists() else ""
        path.write_text(text.replace(context, context + lines) if context else text + lines, "utf-8")
    return len(changes)


@pytest.mark.parametrize(
    ("what", "check"), [("rule", RULE), ("structure", STRUCTURE)], ids=["rule", "structure"]
)
def test_it_takes_its_own_file_and_one_table(what, check, tmp_path):
    diff = re.search(rf"## Add a {what}\n.*?```diff\n(.*?)```", PAGE, re.S)[1]
    assert apply(diff, shutil.copytree(ROOT / "src" / "infometric", tmp_path / "infometric")) == 2
    start = "import torch, infometric as im\nfrom tests import oracle\ntorch.manual_seed(0)\n"
    script = f"{start}inputs = torch.randn(10, 4, dtype=torch.float64)\n{check}"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=ENVIRONMENT, check=True)
