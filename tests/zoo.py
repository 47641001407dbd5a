"""Small models with everything that trips up per-example gradients. Each gives logits."""

import warnings
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from tests import oracle

EXAMPLES = 9  # batches of 4, 4 and 1; sequences have 4 tokens too, so that sizes give nothing away
VECTORS, SEQUENCES, IMAGES, TOKENS = (4,), (4, 4), (2, 5, 5), "tokens"


class Net(nn.Module):
    """A model from a function of itself and the input. A tuple is a parameter's shape."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part)) if isinstance(part, tuple) else part)

    def forward(self, x):
        return self.function(self, x)


class Power(nn.Module):
    """A layer that has no rule."""

    def __init__(self):
        super().__init__()
        self.exponent = nn.Parameter(torch.tensor([0.7]))

    def forward(self, x):
        return x * (1 + x * x) ** self.exponent


@dataclass
class Case:
    build: object
    shape: object = VECTORS
    general: tuple = ()  # prefixes of the parameters that may take the general path

    def make(self):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            model = self.build().double()
        with torch.no_grad():
            for tensor in model.parameters():
                tensor.add_(0.2 * torch.randn_like(tensor))
            for name, tensor in model.named_buffers():
                if "running" in name:
                    tensor.add_(torch.rand_like(tensor))
        if self.shape == TOKENS:
            return model, torch.randint(6, (EXAMPLES, 4))
        return model, torch.randn(EXAMPLES, *self.shape, dtype=torch.float64)


def lin(inputs=4, outputs=4, **kwargs):
    return nn.Linear(inputs, outputs, **kwargs)


def then_head(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.AdaptiveAvgPool1d(7), lin(7, 3))


def around(function, **parts):
    """``function`` between two linear layers."""
    return Net(lambda m, x: m.head(function(m, m.stem(x)).tanh()), stem=lin(), head=lin(4, 3), **parts)


def tied():
    model = Net(
        lambda m, x: m.head(m.mix(m.embed(x)).tanh()), embed=nn.Embedding(6, 4), mix=lin(), head=lin(4, 6)
    )
    model.head.weight = model.embed.weight
    return model


def frozen():
    model = around(lambda m, h: m.mid(h), mid=lin(), spare=lin())
    model.stem.weight.requires_grad_(False)
    model.mid.bias.requires_grad_(False)
    return model


def lora(function):
    model = around(function, base=lin(), a=(2, 4), b=(4, 2))
    model.base.requires_grad_(False)
    return model


def skip(m, h):
    out = F.relu(m.mid(h), inplace=True).clone()
    out += h
    return out


def class_token(expand):
    def function(m, h):
        h = torch.cat([expand(m.token, len(h)), h], 1) + m.positions[:, :5]
        return m.attend(h, h, h)[0][:, 0]

    return around(
        function, token=(1, 1, 4), positions=(1, 7, 4), attend=nn.MultiheadAttention(4, 2, batch_first=True)
    )


def sequence_first(m, h):
    return m.encode(h.transpose(0, 1)).mean(0)


def experts(m, h):
    tokens = h.flatten(0, 1)
    weight, choice = m.gate(tokens).softmax(-1).max(-1)
    out = torch.zeros_like(tokens)
    for number, expert in enumerate(m.experts):
        rows = (choice == number).nonzero()[:, 0]
        out = out.index_add(0, rows, expert(tokens[rows]) * weight[rows, None])
    return out.view_as(h)


def masked_experts(m, h):
    weight, choice = m.gate(h).softmax(-1).max(-1)
    out = torch.zeros_like(h)
    for number, expert in enumerate(m.experts):
        out[choice == number] = expert(h[choice == number])
    return out * weight[:, None]


def stacked_experts(m, h):
    tokens = h.flatten(0, 1)
    weights, choices = m.gate(tokens).softmax(-1).topk(2)
    out = torch.zeros_like(tokens)
    for number in choices.unique():
        ranks, rows = torch.where(number == choices.T)
        hidden = F.linear(tokens[rows], m.w[number], m.b[number]).tanh()
        out.index_add_(0, rows, hidden * weights[rows, ranks, None])
    return out.view_as(h)


def sorted_experts(m, h):
    tokens = h.flatten(0, 1)
    weight, choice = m.gate(tokens).softmax(-1).max(-1)
    order, counts = choice.argsort(), choice.bincount(minlength=3).tolist()
    parts = [(w @ rows.T).T for rows, w in zip(tokens[order].split(counts), m.w, strict=True)]
    return (torch.cat(parts)[order.argsort()] * weight[:, None]).view_as(h)


def picked_matrices(m, h):
    """Picks a matrix of one stack for each token, and a matrix of another for each example."""
    tokens = h.flatten(0, 1)
    tokens = torch.bmm(m.w[tokens[:, :3].argmax(1)], tokens[..., None]).view_as(h).tanh()
    return torch.bmm(tokens, m.v.mT[h[:, 0, :2].argmax(1)])


def pack(m, x):
    lengths = (x[:, :, 0] > 0).sum(1).clamp_min(1).cpu()
    return pack_padded_sequence(m.stem(x), lengths, batch_first=True, enforce_sorted=False)


def packed(m, x):
    return m.head(m.rnn(pack(m, x))[1][0])


def repadded(m, x):
    return m.head(pad_packed_sequence(m.rnn(pack(m, x))[0], batch_first=True, total_length=4)[0].sum(1))


class VariableLengthAttention(torch.autograd.Function):
    """Attention within each run of tokens ``(N, heads, width)``, as opaque as flash attention's kernel."""

    @staticmethod
    def forward(ctx, query, key, value, query_ends, key_ends):
        runs = [
            torch.searchsorted(ends, torch.arange(len(tokens), device=ends.device), right=True)
            for tokens, ends in ((query, query_ends), (key, key_ends))
        ]
        scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[2] ** 0.5
        weights = scores.masked_fill(runs[0][:, None] != runs[1], -torch.inf).softmax(2)
        ctx.save_for_backward(query, key, value, weights)
        return torch.einsum("hqk,khd->qhd", weights, value)

    @staticmethod
    def backward(ctx, gradient):
        query, key, value, weights = ctx.saved_tensors
        scores = torch.einsum("qhd,khd->hqk", gradient, value)
        scores = weights * (scores - (weights * scores).sum(2, keepdim=True)) / query.shape[2] ** 0.5
        sums = (
            ("hqk,khd->qhd", scores, key),
            ("hqk,qhd->khd", scores, query),
            ("hqk,qhd->khd", weights, gradient),
        )
        return *(torch.einsum(*arguments) for arguments in sums), None, None


def unpadded(m, h):
    """The queries and the keys are different tokens, and a layer works on the former alone."""
    masks = [(h[..., n] > 0) | (torch.arange(4, device=h.device) == 0) for n in (0, 1)]
    queries, keys = (mask.flatten().nonzero()[:, 0] for mask in masks)
    query, key, value = m.mix(h).view(-1, 3, 2, 2).unbind(1)
    ends = [mask.sum(1).cumsum(0) for mask in masks]
    out = h.new_zeros(len(query), 4)
    out[queries] = m.norm(
        VariableLengthAttention.apply(query[queries], key[keys], value[keys], *ends).flatten(1)
    )
    return out.view_as(h).sum(1)


def uneven_bags(m, x):
    """Two weighted bags for each example, of which some are empty."""
    kept = x.view(-1, 2) > 1
    tokens, offsets = x.view(-1, 2)[kept], F.pad(kept.sum(1).cumsum(0), (1, 0))
    return m.bag(tokens, offsets, tokens.to(m.bag.weight).sin()).view(-1, 2, 3).cumsum(1)


def sorted_batch(m, h):
    order = h.flatten(1)[:, 0].argsort()
    return m.mid(h[order])[order.argsort()]


def clamped(m, h):
    with torch.no_grad():
        m.mid.weight.clamp_(-3, 3)  # a write that changes nothing, since one that does is refused
    return m.act(m.mid(h))


def hooked(m, h):
    h = m.mid(h)
    if h.requires_grad:
        h.register_hook(lambda gradient: -2 * gradient)
    return h


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scale, x):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return scale * x**3

    @staticmethod
    def backward(ctx, gradient):
        return None, 3 * ctx.scale * ctx.saved_tensors[0] ** 2 * gradient


def force(m, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(m.head(m.stem(x).tanh()).sum(), x, create_graph=True)[0]


def encoder(**kwargs):
    return nn.TransformerEncoderLayer(4, 2, 6, **kwargs)


def twice(layer):
    return then_head(layer, nn.Tanh(), layer)


ZOO = {
    "mlp": Case(lambda: nn.Sequential(lin(4, 5), nn.ReLU(), lin(5, 3))),
    "log_softmax": Case(lambda: nn.Sequential(lin(4, 16), nn.LogSoftmax(-1))),
    "train_mode": Case(lambda: then_head(lin(), nn.Dropout(0.5), nn.BatchNorm1d(4)).train()),
    "sequences": Case(lambda: around(lambda m, h: h), SEQUENCES),
    "tied": Case(tied, TOKENS),
    "tied_transpose": Case(lambda: around(lambda m, h: F.linear(h, m.stem.weight.T))),
    "called_twice": Case(lambda: twice(lin())),
    "convolution_twice": Case(lambda: twice(nn.Conv2d(2, 2, 2)), IMAGES),
    "functional": Case(lambda: around(lambda m, h: F.linear(h, m.w, m.b), w=(4, 4), b=(4,))),
    "weight_on_left": Case(lambda: around(lambda m, h: (m.w @ h.T).T, w=(4, 4))),
    "matmul_on_left": Case(lambda: around(lambda m, h: m.w @ h, w=(4, 4)), SEQUENCES),
    "addmm": Case(lambda: around(lambda m, h: torch.addmm(m.b, h, m.w, alpha=2, beta=3), w=(4, 4), b=(4,))),
    "einsum": Case(lambda: around(lambda m, h: torch.einsum("bti,oi->bto", h, m.w), w=(4, 4)), SEQUENCES),
    "einsum_heads": Case(
        lambda: around(lambda m, h: torch.einsum("bti,tio->bto", h, m.w), w=(4, 4, 4)), SEQUENCES
    ),
    "reshaped_weight": Case(lambda: around(lambda m, h: h @ m.w.T.reshape(4, 4), w=(2, 8))),
    "arithmetic": Case(
        lambda: around(
            lambda m, h: (m.a - h).sub(m.b, alpha=2) / m.c.exp() * m.d + m.a / (2 + h.tanh()),
            a=(4,),
            b=(1, 4),
            c=(),
            d=(1,),
        )
    ),
    "rolled_and_padded": Case(
        lambda: around(lambda m, h: F.pad(F.pad(h.roll(1, 1), (0, 0, 1, 0)), (1, -1), "reflect")), SEQUENCES
    ),
    "clamped_in_place": Case(lambda: around(clamped, mid=lin(), act=Power()), general=("act",)),
    "squeezed_output": Case(lambda: Net(lambda m, x: m.fc(x).squeeze(), fc=lin())),
    "scaled_weight": Case(lambda: around(lambda m, h: F.linear(h, m.w * 0.5), w=(4, 4))),
    "where": Case(lambda: around(lambda m, h: m.b.where(h < -0.3, h.where(h < 0.3, m.a)), a=(4,), b=())),
    "class_token": Case(lambda: class_token(lambda token, n: token.expand(n, -1, -1)), SEQUENCES),
    "class_token_repeated": Case(lambda: class_token(lambda token, n: token.repeat(n, 1, 1)), SEQUENCES),
    "position_table": Case(lambda: around(lambda m, h: h + m.table, table=(4, 4)), SEQUENCES),
    "position_lookup": Case(
        lambda: around(lambda m, h: h + m.table(torch.arange(4, device=h.device)), table=nn.Embedding(6, 4)),
        SEQUENCES,
    ),
    "shared_lookup_with_repeats_and_padding": Case(
        lambda: around(
            lambda m, h: h * m.table(torch.tensor([[1, 2, 1, 5]], device=h.device)),
            table=nn.Embedding(6, 4, padding_idx=2),
        ),
        SEQUENCES,
    ),
    "padding_idx": Case(lambda: then_head(nn.Embedding(6, 3, padding_idx=2)), TOKENS),
    "sparse_embedding": Case(lambda: then_head(nn.Embedding(6, 3, sparse=True)), TOKENS),
    "embedding_by_frequency": Case(
        lambda: then_head(nn.Embedding(6, 3, scale_grad_by_freq=True)), TOKENS, ("0",)
    ),
    "embedding_sequence_first": Case(
        lambda: Net(lambda m, x: m.embed(x.T).tanh().sum(0), embed=nn.Embedding(6, 3)), TOKENS
    ),
    "embedding_bag": Case(lambda: then_head(nn.EmbeddingBag(6, 3, padding_idx=2)), TOKENS),
    "embedding_bag_maximum": Case(lambda: then_head(nn.EmbeddingBag(6, 3, mode="max")), TOKENS, ("0",)),
    "uneven_bags": Case(
        lambda: Net(uneven_bags, bag=nn.EmbeddingBag(6, 3, mode="sum", include_last_offset=True)), TOKENS
    ),
    "attention": Case(lambda: then_head(encoder(batch_first=True, norm_first=True)), SEQUENCES),
    "attention_sequence_first": Case(lambda: around(sequence_first, encode=encoder()), SEQUENCES),
    "lstm": Case(
        lambda: around(
            lambda m, h: m.rnn(h)[0][:, -1], rnn=nn.LSTM(4, 2, 2, batch_first=True, bidirectional=True)
        ),
        SEQUENCES,
    ),
    "gru_sequence_first": Case(
        lambda: around(lambda m, h: m.rnn(h.transpose(0, 1))[1][0], rnn=nn.GRU(4, 4)), SEQUENCES
    ),
    "packed": Case(lambda: Net(packed, stem=lin(), rnn=nn.GRU(4, 4), head=lin(4, 3)), SEQUENCES),
    "packed_lstm": Case(
        lambda: Net(repadded, stem=lin(4, 2), rnn=nn.LSTM(2, 2, bidirectional=True), head=lin(4, 3)),
        SEQUENCES,
    ),
    "unpadded_attention": Case(lambda: around(unpadded, mix=lin(4, 12), norm=nn.LayerNorm(4)), SEQUENCES),
    "batch_norm": Case(lambda: then_head(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)), IMAGES),
    "layer_norm": Case(
        lambda: then_head(lin(), nn.LayerNorm(4), nn.LayerNorm((4, 4), bias=False)), SEQUENCES
    ),
    "group_norm": Case(lambda: then_head(nn.Conv2d(2, 4, 2), nn.GroupNorm(2, 4)), IMAGES),
    "instance_norm": Case(
        lambda: then_head(nn.Conv2d(2, 4, 2), nn.InstanceNorm2d(4, affine=True)), IMAGES, ("1",)
    ),
    "rms_norm": Case(lambda: then_head(lin(), nn.RMSNorm(4, eps=1e-6)), SEQUENCES),
    "conv1d": Case(lambda: then_head(nn.Conv1d(4, 3, 2, padding="same"), nn.MaxPool1d(2)), SEQUENCES),
    "conv2d": Case(
        lambda: then_head(nn.Conv2d(2, 3, (2, 3), (2, 1), (1, 2), (2, 1)), nn.MaxPool2d(2)), IMAGES
    ),
    "conv3d": Case(lambda: then_head(nn.Conv3d(2, 2, 2, padding=1, padding_mode="circular")), (2, 3, 3, 2)),
    "conv_grouped": Case(
        lambda: then_head(nn.Conv2d(2, 4, 2, groups=2), nn.Conv2d(4, 4, 2, groups=4)), IMAGES
    ),
    "conv_transposed": Case(
        lambda: then_head(
            nn.ConvTranspose2d(2, 4, 3, 2, 1, 1, groups=2), nn.ConvTranspose2d(4, 1, 2, 1, 0, 1, dilation=2)
        ),
        IMAGES,
    ),
    "conv_over_frames": Case(
        lambda: Net(
            lambda m, x: m.conv(x.flatten(0, 1)[:, None]).view(len(x), -1, 3), conv=nn.Conv2d(1, 2, 3)
        ),
        IMAGES,
    ),
    "channels_last": Case(
        lambda: then_head(nn.Conv2d(2, 3, 2, padding=1)).to(memory_format=torch.channels_last), IMAGES
    ),
    "in_place": Case(lambda: around(skip, mid=lin())),
    "in_place_on_views": Case(lambda: around(skip, mid=lin()), SEQUENCES),
    "weight_norm": Case(lambda: then_head(nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 3, 2))), IMAGES),
    "spectral_norm": Case(lambda: then_head(nn.utils.parametrizations.spectral_norm(lin()))),
    "frozen_and_unused": Case(frozen),
    "lora": Case(lambda: lora(lambda m, h: m.base(h) + h @ m.a.T @ m.b.T), SEQUENCES),
    "lora_merged": Case(lambda: lora(lambda m, h: F.linear(h, m.base.weight + m.b @ m.a))),
    "prelu": Case(lambda: then_head(lin(), nn.PReLU(4), lin(), nn.PReLU()), SEQUENCES),
    "addcmul": Case(
        lambda: around(lambda m, h: m.a.addcmul(h, m.b, value=2).addcmul(m.c, h), a=(4,), b=(4,), c=())
    ),
    "attention_pooling": Case(
        lambda: around(lambda m, h: (h * (h @ m.query).softmax(1)[..., None]).sum(1), query=(4,)), SEQUENCES
    ),
    "vector_product": Case(lambda: around(lambda m, h: h * (h @ m.v)[:, None], v=(4,))),
    "indexed_table": Case(
        lambda: Net(lambda m, x: m.t[x - 3].flatten(1).tanh().cumsum(1), t=(5, 1, 2)), TOKENS
    ),
    "selected_rows": Case(
        lambda: Net(lambda m, x: m.t.index_select(0, x.T.flatten()).view(4, -1).T.cumsum(1), t=(6,)), TOKENS
    ),
    "repeated_batch": Case(lambda: around(lambda m, h: h.repeat(2, 1).sin().view(2, -1, 4).sum(0))),
    "empty_slice": Case(lambda: around(lambda m, h: torch.cat([h.sin(), h[:, 4:]], 1))),
    "complex_svd": Case(
        lambda: around(lambda m, h: torch.linalg.svd(torch.complex(h, h * h)).U.abs()), SEQUENCES, ("stem",)
    ),
    "bilinear": Case(lambda: around(lambda m, h: m.mid(h, h), mid=nn.Bilinear(4, 4, 4)), general=("mid",)),
    "partly_covered": Case(
        lambda: around(lambda m, h: torch.maximum(h, m.stem.bias)), general=("stem.bias",)
    ),
    "experts": Case(
        lambda: around(experts, gate=lin(4, 2), experts=nn.ModuleList([lin(), lin()])),
        SEQUENCES,
    ),
    "masked_experts": Case(
        lambda: around(masked_experts, gate=lin(4, 3), experts=nn.ModuleList([lin(), lin(), nn.PReLU(4)]))
    ),
    "stacked_experts": Case(
        lambda: around(stacked_experts, gate=lin(4, 3), w=(3, 4, 4), b=(3, 4)), SEQUENCES
    ),
    "sorted_experts": Case(lambda: around(sorted_experts, gate=lin(4, 3), w=(3, 4, 4)), SEQUENCES),
    "picked_matrices": Case(lambda: around(picked_matrices, w=(3, 4, 4), v=(2, 4, 4)), SEQUENCES),
    "sorted_batch": Case(lambda: around(sorted_batch, mid=lin())),
    "sorted_convolution": Case(
        lambda: around(lambda m, h: sorted_batch(m, h[..., None])[..., 0], mid=nn.Conv1d(4, 4, 1)),
        general=("mid.weight",),
    ),
    "loop_over_examples": Case(
        lambda: around(lambda m, h: torch.stack([m.mid(row) for row in h]), mid=lin()),
        general=("stem",),
    ),
    "global_maximum": Case(lambda: around(lambda m, h: (h - h.max()).softmax(-1)), general=("",)),
    "last_token": Case(lambda: around(lambda m, h: h[torch.arange(len(h)), h[..., 0].argmax(1)]), SEQUENCES),
    "fourier": Case(
        lambda: around(lambda m, h: torch.fft.irfft(torch.fft.rfft(h) * m.w), w=(3,)), general=("w",)
    ),
    "custom_function": Case(lambda: around(lambda m, h: Cube.apply(0.5, h))),
    "gradient_hook": Case(lambda: around(hooked, mid=lin()), general=("mid",)),
    "checkpoint": Case(lambda: around(lambda m, h: checkpoint(m.mid, h, use_reentrant=False), mid=lin())),
    "gradient_inside": Case(lambda: Net(force, stem=lin(), head=lin(4, 1, bias=False)), general=("",)),
    "squeezed": Case(
        lambda: around(lambda m, h: m.mid(h[..., None].squeeze()).view(-1, 4), mid=Power()),
        general=("mid",),
    ),
    "masked_classes": Case(
        lambda: Net(lambda m, x: m.fc(x).masked_fill(F.pad(x[:, :2] > 0, (0, 2)), -torch.inf), fc=lin())
    ),
}


@cache
def contributions(name):
    """The oracle's matrix for each of a case's examples. Several test files share it: do not write to it."""
    return oracle.contributions(*ZOO[name].make())
