"""The table of autograd's operations: where each has its examples, and its fast rule."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from infometric.core.graph import Node, op_name
from infometric.engine import rules
from infometric.engine.ownership import axes, moves


@dataclass(frozen=True)
class Operation:
    """What is known of an operation. The default is nothing: its axis is measured, and it has no rule.

    Attributes:
        follow: Says where an operand has the examples.
        rule: Gives the rule, if there is one, for the operand in a slot when all examples share it.
    """

    follow: axes.Follow = lambda at: None
    rule: Callable[[Node, int], rules.Rule | None] = lambda node, slot: None


# By the names of their nodes, without "Backward0", or else of their classes; patterns are allowed.
OPERATIONS = {
    "Mm Bmm Addmm Baddbmm": Operation(axes.matrix_product, rules.matrix_product),
    "GroupedMm *_grouped_mm_fallback_*": Operation(axes.grouped_product, rules.grouped_product),
    "ThnnFusedGruCell ThnnFusedLstmCell": Operation(axes.cell, rules.cell),
    "Mv": Operation(axes.weighted, rules.vector_product),
    "Convolution": Operation(axes.by_first_axis(axes.weighted), rules.convolution),
    "Embedding": Operation(axes.table, rules.lookup),
    "Index IndexSelect": Operation(moves.take, rules.lookup),
    "IndexAdd IndexCopy IndexPut IndexPutImpl": Operation(moves.put),
    "EmbeddingBag": Operation(axes.table, rules.bags),
    "NativeLayerNorm": Operation(axes.layer_norm, rules.layer_norm),
    "FusedRmsNorm": Operation(axes.layer_norm, rules.rms_norm),
    "NativeGroupNorm": Operation(axes.by_first_axis(axes.weighted), rules.group_norm),
    "NativeBatchNorm CudnnBatchNorm MiopenBatchNorm": Operation(axes.batch_norm, rules.batch_norm),
    "Add Addcmul Div Expand Mul PreluKernel Repeat Sub Where": Operation(axes.broadcast, rules.elementwise),
    "Abs Clamp ClampMin Cos Erf Exp Log MaskedFill Neg Pow Rsqrt Rsub Sin Sqrt": Operation(axes.broadcast),
    "Elu Gelu Hardsigmoid Hardswish Hardtanh LeakyRelu LogSigmoid Mish Relu": Operation(axes.broadcast),
    "Sigmoid Silu Softplus Tanh": Operation(axes.broadcast),
    "EluBackward GeluBackward LeakyReluBackward SigmoidBackward": Operation(axes.broadcast),
    "SoftplusBackward TanhBackward ThresholdBackward": Operation(axes.broadcast),
    "Alias Clone ReshapeAlias Squeeze ToCopy UnsafeView Unsqueeze View": Operation(axes.reshape),
    "Permute T Transpose": Operation(axes.permute),
    "Cat": Operation(moves.join),
    "Slice Split SplitWithSizes UnsafeSplit": Operation(moves.cut),
    "Cumsum Gather LogSoftmax SafeSoftmax Scatter ScatterAdd Softmax Sort Topk": Operation(axes.along("dim")),
    "Flip Roll": Operation(axes.along("dims")),
    "Stack": Operation(axes.stack),
    "ConstantPadNd": Operation(axes.padding("pad")),
    "*Pad[123]D": Operation(axes.padding("padding")),
    "Amax LinalgVectorNorm Logsumexp Mean Select Sum Unbind Var": Operation(axes.reduction),
    "AdaptiveAvgPool* AdaptiveMaxPool* AvgPool* MaxPool*": Operation(axes.by_first_axis(axes.broadcast)),
    "ScaledDotProduct* Upsample*": Operation(axes.by_first_axis(axes.broadcast)),
}


def known_of(node: Node) -> Operation:
    """A node's entry in the table."""
    return _entry(op_name(node) or type(node).__name__)


@cache
def _entry(name: str) -> Operation:
    listed = (
        entry for names, entry in OPERATIONS.items() if any(fnmatchcase(name, n) for n in names.split())
    )
    return next(listed, Operation())
