"""Private parts of other libraries are touched in core/compat.py alone, and only when a model needs them."""

import ast
import importlib.util
from pathlib import Path

import pytest
import torch
from torch import nn

import infometric as im
from infometric.core import compat
from tests import oracle

PACKAGE = Path(im.__file__).parent
LIBRARIES = ("torch", "transformers", "accelerate", "peft", "bitsandbytes", "kernels")
NAMED_TUPLE_METHODS = {"_replace", "_make", "_asdict", "_fields"}
LOOK_UPS = {"getattr", "hasattr", "setattr", "delattr", "set_temporarily"}
TORCHS_ATTRIBUTES = {*dir(nn.Module()), *dir(torch.Tensor)}


def nodes_of(source):
    """The nodes of a syntax tree, without the many that could neither define nor use a private name."""
    plain = ast.expr_context | ast.operator | ast.cmpop | ast.arg | ast.keyword | ast.BinOp | ast.Tuple
    return [node for node in ast.walk(ast.parse(source)) if not isinstance(node, plain)]


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def is_self(node):
    if isinstance(node, ast.Call):
        return getattr(node.func, "id", None) == "super"
    return getattr(node, "id", None) in ("self", "cls")


def defined_names(nodes):
    """The names that a file gives to its functions, classes, variables and its objects' attributes."""
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            yield node.attr


def strings_in(node):
    """The strings and the keywords that a call, a subscript or a comparison has as its direct operands."""
    if not isinstance(node, ast.Call | ast.Subscript | ast.Compare):
        return
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.JoinedStr):
            child = child.values[0]
        if isinstance(child, ast.Constant) and isinstance(child.value, str):
            yield child.value
        elif isinstance(child, ast.keyword) and child.arg:
            yield child.arg


def looks_up_an_attribute(node):
    """Whether an expression uses a string as the name of an attribute, of any object but ``self``."""
    source = ast.unparse(node)
    if isinstance(node, ast.Call) and ast.unparse(node.func) in LOOK_UPS:
        return not is_self(node.args[0])
    return ("vars(" in source or ".__dict__" in source) and "vars(self)" not in source


def private_attributes(node):
    if isinstance(node, ast.Attribute) and is_private(node.attr) and not is_self(node.value):
        yield node.attr
    for string in strings_in(node):
        if is_private(string) and looks_up_an_attribute(node):
            yield string


def imported_paths(node):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)


def private_uses(nodes, ours):
    """The lines and names at which a file uses something private that the package does not define."""
    for node in nodes:
        for name in private_attributes(node):
            is_foreign = name in TORCHS_ATTRIBUTES or name not in ours
            if is_foreign and name not in NAMED_TUPLE_METHODS:
                yield node.lineno, name
        for path in imported_paths(node):
            if path.startswith(LIBRARIES) and any(map(is_private, path.split("."))):
                yield node.lineno, path
        if isinstance(node, ast.Constant) and str(node.value).startswith(("_saved_", "_raw_saved_")):
            yield node.lineno, node.value
        for string in strings_in(node):
            if string.startswith(LIBRARIES) and "sys.modules" in ast.unparse(node):
                yield node.lineno, f"sys.modules[{string!r}]"


def test_no_other_file_uses_a_private_name_of_another_library():
    files = {path: nodes_of(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}
    del files[Path(compat.__file__)]
    ours = {name for nodes in files.values() for name in defined_names(nodes)}
    uses = {
        f"{path.relative_to(PACKAGE)}:{line} {name}"
        for path, nodes in files.items()
        for line, name in private_uses(nodes, ours)
    }
    assert not uses, "\n".join(sorted(uses))


@pytest.mark.parametrize(
    "source",
    [
        "node._saved_dim",
        "module._parameters",
        "torch._C.anything",
        "getattr(module, '_hf_hook', None)",
        "getattr(node, f'_saved_{name}')",
        "name = f'_raw_saved_{name}'",
        "vars(module)['_use_kernels']",
        "vars(module).get('_use_kernels')",
        "vars(value).update(_batch_shape=shape)",
        "'_hf_hook' in module.__dict__",
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.distributions.transforms import _InverseTransform",
        "sys.modules.get('transformers.cache_utils')",
    ],
)
def test_the_scan_finds_each_way_to_reach_a_private_name(source):
    assert list(private_uses(nodes_of(source), ours={"_parameters"}))


def test_the_scan_accepts_the_packages_own_private_names():
    source = "self._version; other._ours; point._replace(x=1); vars(other)['_ours']; record['_data_files']"
    assert not list(private_uses(nodes_of(source), ours={"_ours"}))


def test_importing_compat_reads_nothing_private(monkeypatch):
    monkeypatch.delattr(torch, "_weight_norm")
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    monkeypatch.delattr(torch.autograd.grad_mode, "_unsafe_preserve_version_counter")
    monkeypatch.delattr(torch.utils.checkpoint, "_checkpoint_without_reentrant_generator")
    spec = importlib.util.spec_from_file_location("fresh_compat", compat.__file__)
    fresh = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(fresh)

    assert not fresh.cpu_has_bfloat16()
    assert not fresh.is_fused_weight_norm(torch.add)
    with pytest.raises(im.ModelError, match="weight normalisation"):
        fresh.is_fused_weight_norm(torch.nn.utils.weight_norm)


def test_a_model_that_leaves_its_weights_alone_needs_no_reset_of_version_counters(monkeypatch):
    monkeypatch.delattr(torch.autograd.grad_mode, "_unsafe_preserve_version_counter")
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    inputs = torch.randn(5, 4).double()
    info = im.fisher(model, inputs, "categorical", estimator=im.Exact())
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, inputs).diagonal()) < 1e-12


def test_a_missing_saved_attribute_names_the_operation_and_the_version():
    node = torch.ones(2, requires_grad=True).softmax(0).grad_fn
    assert compat.saved(node, "dim") == 0
    assert compat.saved(node, "renamed", None) is None
    with pytest.raises(im.ModelError, match="SoftmaxBackward0") as error:
        compat.saved(node, "renamed")
    assert torch.__version__ in str(error.value)
