"""The table of what the engine knows about each of autograd's operations.

An entry says how the dimension of the examples passes through the operation (see `ownership`), and which of
the `rules` gives the per-example gradients of an operand that all the examples share, such as a weight. An
operation that is not listed still works: `measure` finds the examples' dimension by experiment, and a
parameter that it reads takes the general path, which is plain autograd on one example at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from infometric.core.graph import Node, op_name_of_type
from infometric.engine import rules
from infometric.engine.ownership import axes, moves
from infometric.engine.uses import Rule


@dataclass(frozen=True)
class Operation:
    """One entry of `OPERATIONS`.

    Attributes:
        propagate: Finds which example each element of an operand belongs to. By default it cannot tell.
        rule: Selects the rule for a node's shared operand in a slot. By default there is none.
    """

    propagate: axes.Propagator = lambda query: None
    rule: Callable[[Node, int], Rule | None] = lambda node, slot: None


# A key is a list of names or glob patterns, separated by spaces. A built-in node's name leaves out its
# "Backward0", and any other node goes by the name of its class. The first entry that matches is used.
OPERATIONS = {
    "Mm Bmm Addmm Baddbmm": Operation(axes.matrix_product, rules.matrix_product),
    "GroupedMm *_grouped_mm_fallback_*": Operation(axes.grouped_product, rules.grouped_product),
    "ThnnFusedGruCell ThnnFusedLstmCell": Operation(axes.recurrent_cell, rules.recurrent_cell),
    "Mv": Operation(axes.input_and_weights, rules.vector_product),
    "Convolution": Operation(axes.only_dim_0(axes.input_and_weights), rules.convolution),
    "Embedding": Operation(axes.embedding, rules.lookup),
    "Index IndexSelect": Operation(moves.take, rules.lookup),
    "IndexAdd IndexCopy IndexPut IndexPutImpl": Operation(moves.put),
    "EmbeddingBag": Operation(axes.embedding, rules.embedding_bag),
    "NativeLayerNorm": Operation(axes.layer_norm, rules.layer_norm),
    "FusedRmsNorm": Operation(axes.layer_norm, rules.rms_norm),
    "NativeGroupNorm": Operation(axes.only_dim_0(axes.input_and_weights), rules.group_norm),
    "NativeBatchNorm CudnnBatchNorm MiopenBatchNorm": Operation(axes.batch_norm, rules.batch_norm),
    "Add Addcmul Div Expand Mul PreluKernel Repeat Sub Where": Operation(axes.broadcast, rules.elementwise),
    "Abs Clamp ClampMin Cos Erf Exp Log MaskedFill Neg Pow Rsqrt Rsub Sin Sqrt": Operation(axes.broadcast),
    "Elu Gelu Hardsigmoid Hardswish Hardtanh LeakyRelu LogSigmoid Mish Relu": Operation(axes.broadcast),
    "Sigmoid Silu Softplus Tanh": Operation(axes.broadcast),
    "EluBackward GeluBackward LeakyReluBackward SigmoidBackward": Operation(axes.broadcast),
    "SoftplusBackward TanhBackward ThresholdBackward": Operation(axes.broadcast),
    "Alias Clone ReshapeAlias Squeeze ToCopy UnsafeView Unsqueeze View": Operation(axes.reshape),
    "Permute T Transpose": Operation(axes.permute),
    "Cat": Operation(moves.concatenate),
    "Slice Split SplitWithSizes UnsafeSplit": Operation(moves.slice_or_split),
    "Cumsum Gather LogSoftmax SafeSoftmax Scatter ScatterAdd Softmax Sort Topk": Operation(axes.along("dim")),
    "Flip Roll": Operation(axes.along("dims")),
    "Stack": Operation(axes.stack),
    "ConstantPadNd": Operation(axes.padding("pad")),
    "*Pad[123]D": Operation(axes.padding("padding")),
    "Amax LinalgVectorNorm Logsumexp Mean Select Sum Unbind Var": Operation(axes.reduction),
    "AdaptiveAvgPool* AdaptiveMaxPool* AvgPool* MaxPool*": Operation(axes.only_dim_0(axes.broadcast)),
    "ScaledDotProduct* Upsample*": Operation(axes.only_dim_0(axes.broadcast)),
}


def operation_of(node: Node) -> Operation:
    """A node's entry in `OPERATIONS`, or the default entry."""
    return _operation_of_type(type(node))  # type: ignore[arg-type]


@cache
def _operation_of_type(node_type: type) -> Operation:
    name = op_name_of_type(node_type) or node_type.__name__
    for patterns, operation in OPERATIONS.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return operation
    return Operation()
