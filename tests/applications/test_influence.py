"""Influence scores name the right examples, however the data comes."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import infometric as im
from tests import oracle
from tests.applications import dense


@pytest.fixture
def job():
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    data = TensorDataset(torch.randn(23, 4, dtype=torch.float64), torch.arange(23) % 3)
    return model, data, [data[:3]]


def scores_of(gradients, found):
    return gradients @ dense.inverse(found.metric.to_dense(), found.damping) @ gradients.T


def test_the_defaults_are_ekfac_and_a_damping_in_its_units(job):
    model, data, queries = job
    found = im.influence(model, data, queries, "categorical", batch_size=5)
    gradients = dense.gradients(model, dense.cross_entropies(model, *data.tensors))
    assert (found.metric.structure, found.metric.examples, found.examples) == ("ekfac", 23, 23)
    assert oracle.distance(found.scores, scores_of(gradients, found)[:3]) < 1e-9
    own = im.self_influence(model, data, "categorical", batch_size=5)
    assert oracle.distance(own, scores_of(gradients, found).diagonal()) < 1e-9

    scaled = im.influence(model, data, queries, "categorical", metric=found.metric * 1000)
    assert oracle.distance(1000 * scaled.scores, found.scores) < 1e-9


def test_scores_predict_leaving_an_example_out():
    inputs = torch.randn(400, 3, dtype=torch.float64)
    targets = inputs.sum(1, keepdim=True) + torch.randn(400, 1)
    model = nn.Linear(3, 1, bias=False).double()
    model.weight.data = torch.linalg.lstsq(inputs, targets).solution.T

    def loss_without(row):
        kept = torch.arange(400) != row
        return (inputs[0] @ torch.linalg.lstsq(inputs[kept], targets[kept]).solution - 9).square() / 2

    query = [(inputs[:1], torch.tensor([[9.0]]))]
    found = im.influence(model, [(inputs, targets)], query, "gaussian", damping=0)
    rises = torch.cat([loss_without(row) - loss_without(-1) for row in range(20)])
    assert oracle.distance(found.scores[0, :20] / 400, rises) < 0.05


@pytest.mark.parametrize("top", [1, 4, 15, 50])
def test_top_keeps_both_ends(job, top):
    model, data, queries = job
    whole = im.influence(model, data, queries, "categorical", batch_size=3)
    found = im.influence(model, data, queries, "categorical", batch_size=3, metric=whole.metric, top=top)
    torch.testing.assert_close((found.scores, found.indices), tuple(whole.scores.topk(min(top, 23))))
    lowest = whole.scores.topk(min(top, 23), largest=False)
    torch.testing.assert_close((found.harmful_scores, found.harmful_indices), tuple(lowest))
    assert found.stability(whole).tolist() == [1, 1, 1]


def test_stability_is_the_share_that_stays(job):
    first = im.influence(*job, "categorical", top=5)
    second = im.influence(*job, "categorical", top=5, damping=1e6)
    shared = [len({*a.tolist()} & {*b.tolist()}) for a, b in zip(first.indices, second.indices, strict=True)]
    assert min(shared) < 5
    assert first.stability(second, top=5).tolist() == pytest.approx([count / 5 for count in shared])
    with pytest.raises(im.ArgumentError, match="seed has no effect"):
        im.influence(*job, "categorical", metric=first.metric, seed=1)


def test_shuffled_and_single_use_data(job):
    model, data, queries = job
    found = im.influence(model, data, queries, "categorical")
    options = {"family": "categorical", "metric": found.metric}
    for train in (DataLoader(data, 5, shuffle=True, drop_last=True), iter(DataLoader(data, 5))):
        torch.testing.assert_close(im.influence(model, train, iter(queries), **options).scores, found.scores)

    with pytest.raises(im.DataError, match="Two readings of train differ"):
        im.influence(model, DataLoader(data, 5, sampler=SubsetRandomSampler(range(23))), queries, **options)
    with pytest.raises(im.DataError, match="only once"):
        im.self_influence(model, iter(queries), "categorical")


def test_a_metric_selects_its_parameters_and_must_be_of_these_weights(job):
    model, data, queries = job
    info = im.fisher(model, data, "categorical", structure="ekfac")
    found = im.influence(model, data, queries, "categorical", metric=info, params="2.*")
    model[0].requires_grad_(False)
    gradients = dense.gradients(model, dense.cross_entropies(model, *data.tensors))
    assert oracle.distance(found.scores, scores_of(gradients, found)[:3]) < 1e-9

    model[0].weight.data += 0.1
    with pytest.raises(im.ArgumentError, match="other weights"):
        im.influence(model, data, queries, "categorical", metric=found.metric)
    with pytest.raises(im.DataError, match="needs labels"):
        im.influence(model, data, [data.tensors[0]], "categorical")


@pytest.fixture
def language_model():
    sizes = {"vocab_size": 384, "n_positions": 16, "n_embd": 4, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1))
    model.transformer.wte.requires_grad_(False)
    return model.double().eval()


def text_gradients(model, texts):
    """Each text by itself. One without tokens has a gradient of zero."""

    def loss(ids):
        logits = model(torch.tensor([ids or [0]])).logits[0, :-1]
        return nn.functional.cross_entropy(logits, torch.tensor(ids[1:], dtype=torch.long), reduction="sum")

    return dense.gradients(model, map(loss, texts))


def as_lists(texts):
    return [{"input_ids": ids, "labels": ids} for ids in texts]


def packed(texts):
    ids = torch.tensor([[token for text in texts for token in text]])
    positions = torch.cat([torch.arange(len(text)) for text in texts])[None]
    return [{"input_ids": ids, "labels": ids, "position_ids": positions}]


def padded_on_the_left(texts):
    ids = torch.tensor([[0] * (7 - len(text)) + text for text in texts])
    return [{"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.where(ids > 0, -100)}]


@pytest.mark.parametrize("form", [as_lists, packed, padded_on_the_left])
def test_texts_keep_their_places(language_model, form):
    texts = [[3, 4], [5, 6, 7, 8, 9, 3, 4], [9, 8], [4, 4, 5]]
    if form is as_lists:
        texts.insert(1, [])
    found = im.influence(language_model, form(texts), form(texts), "categorical")
    assert oracle.distance(found.scores, scores_of(text_gradients(language_model, texts), found)) < 1e-9


@pytest.mark.parametrize("form", [list, lambda texts: [{"text": text} for text in texts]])
def test_empty_texts_keep_their_indices(language_model, form):
    texts = ["", "one", " ", "", "three", "ten", "", "six"]
    tokenizer = transformers.ByT5Tokenizer()
    batches = im.text_batches(form(texts), tokenizer, batch_size=3)
    found = im.influence(language_model, batches, batches, "categorical")
    ids = [tokenizer(text)["input_ids"] if text.strip() else [] for text in texts]
    assert oracle.distance(found.scores, scores_of(text_gradients(language_model, ids), found)) < 1e-9
