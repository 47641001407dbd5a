"""Which tokens count, however the batch says so."""

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import infometric as im
from tests import oracle
from tests.zoo import Net

pytestmark = pytest.mark.filterwarnings("error::infometric.model.validation.InputWarning")

SMALL = {"vocab_size": 7, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 4, "max_position_embeddings": 12, "initializer_range": 0.5}
MASK = (torch.arange(5) < torch.tensor([[5], [3], [4]])).long()
IDS = torch.tensor([[3, 1, 4, 1, 5], [2, 6, 5, 3, 5], [6, 2, 4, 3, 3]])
ANSWER = (torch.arange(5) >= 2).long().expand(3, 5)
LABELS = IDS.where((MASK * ANSWER).bool(), -100)


def causal():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL))


def plain_model():
    return nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))


def check(model, batch, spans, call=lambda model, ids: model(ids).logits, **options):
    """Against each example by itself and without padding, at the positions ``spans(length)``."""
    info = im.fisher(model.double(), [batch], "categorical", estimator=im.Exact(), **options)
    alone = [ids[None, :length] for ids, length in zip(IDS, MASK.sum(1), strict=True)]
    truth = oracle.fisher(model, alone, call=lambda m, ids: call(m, ids)[:, spans], names=list(info.paths))
    assert oracle.distance(oracle.flat(info.diagonal()), truth.diagonal()) < 1e-5  # Llama's norms are float32
    return info


PADDED = {"input_ids": IDS * MASK, "attention_mask": MASK}
ANSWERS = {
    "completion_mask": PADDED | {"completion_mask": ANSWER},
    "assistant_masks": PADDED | {"assistant_masks": ANSWER.bool()},
    "as_lists": PADDED | {"assistant_masks": ANSWER.tolist()},
    "both": PADDED | {"completion_mask": ANSWER, "assistant_masks": MASK},
    "beside_labels": PADDED | {"completion_mask": ANSWER, "labels": IDS.where(MASK.bool(), -100)},
    "shift_labels": PADDED | {"labels": IDS, "shift_labels": LABELS.roll(-1, 1)},
    "tuple": (IDS * MASK, MASK, LABELS),
    "tuple_with_any_padding": [IDS, MASK.bool(), IDS.where(ANSWER.bool(), -100)],
    "tuple_with_an_index": (IDS, MASK, LABELS, torch.arange(3)),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_ways_to_mark_an_answer(name):
    model = causal()
    assert not check(model, ANSWERS[name], slice(1, -1)).notes
    found, expected = (
        im.fisher(model, [batch], "categorical", estimator=im.Empirical()).diagonal()
        for batch in (ANSWERS[name], PADDED | {"labels": LABELS})
    )
    torch.testing.assert_close(found, expected)


def test_shift_labels_may_score_the_last_position():
    model, last = causal().double(), torch.full((3, 5), -100).index_fill(1, torch.tensor(4), 2)
    info = im.fisher(model, [{"input_ids": IDS, "shift_labels": last}], "categorical", estimator=im.Exact())
    truth = oracle.fisher(model, IDS, call=lambda m, ids: m(ids).logits[:, -1])
    assert oracle.distance(oracle.flat(info.diagonal()), truth.diagonal()) < 1e-5


@pytest.mark.parametrize("forward", [None, lambda model, batch: model(batch[0], attention_mask=batch[1])])
@pytest.mark.parametrize(
    ("build", "spans", "rest"),
    [
        (causal, slice(None, -1), ()),
        (lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)), slice(None), ()),
        (lambda: hf.BertForTokenClassification(hf.BertConfig(**SMALL)), slice(None), ()),
        (lambda: hf.BertForTokenClassification(hf.BertConfig(**SMALL)), slice(None), (IDS % 2,)),
        (lambda: hf.BertForSequenceClassification(hf.BertConfig(**SMALL)), slice(None), (IDS[:, 0] % 2,)),
    ],
)
def test_a_mask_in_second_place(build, spans, rest, forward):
    assert not check(build(), (IDS * MASK, MASK, *rest), spans, forward=forward).notes


def test_a_mask_in_third_place_or_on_the_left():
    model = hf.BertForSequenceClassification(hf.BertConfig(**SMALL))
    check(model, (IDS * MASK, IDS[:, 0] % 2, MASK), slice(None))
    left = torch.stack(
        [row.roll(5 - int(length)) for row, length in zip(IDS * MASK, MASK.sum(1), strict=True)]
    )
    check(causal(), (left, MASK.flip(1)), slice(None, -1))


def test_a_model_of_ones_own_with_a_mask_before_the_labels():
    check(plain_model(), (IDS, MASK, IDS), slice(None), call=lambda model, ids: model(ids))


UNNAMED_MASKS = {
    "integers": (IDS, MASK),
    "booleans": (IDS, MASK.bool()),
    "inverted": (IDS * MASK, MASK == 0),
    "scattered": (IDS, IDS % 2),
    "answer": (IDS, ANSWER, IDS),
    "after_the_labels": (IDS, IDS, MASK),
    "inverted_after_the_labels": (IDS * MASK, IDS, 1 - MASK),
}


@pytest.mark.parametrize("name", UNNAMED_MASKS)
def test_a_mask_that_may_be_labels_is_refused(name):
    unpadded = tuple(torch.ones_like(item) if item.max() <= 1 else item for item in UNNAMED_MASKS[name])
    with pytest.raises(im.DataError, match="mask or labels"):
        im.fisher(plain_model(), [unpadded, UNNAMED_MASKS[name]], "categorical")


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        ((IDS, MASK), {"forward": lambda model, batch: (model(batch[0]), batch[1])}),
        ((IDS, MASK), {"weights": lambda batch: batch[1]}),
        ((IDS, IDS.where(MASK.bool(), -100), MASK), {}),
    ],
)
def test_a_mask_in_a_tuple_that_is_applied(batch, options):
    check(plain_model(), batch, slice(None), call=lambda model, ids: model(ids), **options)


@pytest.mark.parametrize("order", [1, -1])
def test_a_batch_with_only_two_of_the_classes_has_labels(order):
    assert im.fisher(plain_model(), [(IDS, IDS % 2), (IDS, IDS)][::order], "categorical").examples == 6


def test_a_mask_among_the_inputs_is_not_overlooked():
    with pytest.raises(im.DataError, match="padding would count"):
        im.fisher(Net(lambda m, x: m.body(x[0]), body=plain_model()), [((IDS, MASK), IDS)], "categorical")

    model = Net(lambda m, x: m.body(x["input_ids"]), body=plain_model())
    check(model, (PADDED, IDS), slice(None), call=lambda model, ids: model.body(ids))


def test_a_mask_that_a_classifier_would_take_is_not_withheld():
    class Pooling(Net):
        def forward(self, ids, padding_mask=None):
            return self.body(ids).mean(1)

    with pytest.raises(im.DataError, match="mask or labels"):
        im.fisher(Pooling(None, body=plain_model()), [(IDS, MASK)], "categorical")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("labels", [IDS.where(MASK.bool(), -1), IDS.where(MASK.bool(), 255).byte()])
def test_a_label_that_is_no_class_is_refused_in_any_batch(labels, device):
    batches = [(IDS.to(device), batch_labels.to(device)) for batch_labels in (IDS, IDS, labels, IDS)]
    with pytest.raises(im.DataError, match="not one of the model's 7 classes"):
        im.fisher(plain_model().to(device), batches, "categorical")


@pytest.mark.parametrize("dtype", [torch.long, torch.float32])
@pytest.mark.parametrize("shape", [(3, 5), (3, 5, 1)])
def test_binary_labels_of_minus_100_are_ignored(shape, dtype):
    model = Net(lambda m, ids: m.table(ids).view(-1, *shape[1:]), table=nn.Embedding(7, 1))
    labels = (IDS % 2).where(MASK.bool(), -100).to(dtype)
    info = im.fisher(model, [(IDS, labels)], "bernoulli", estimator=im.Exact())
    p = model.table.weight.detach()[:, 0].sigmoid()
    expected = IDS[MASK.bool()].bincount(minlength=7) * p * (1 - p) / 3
    torch.testing.assert_close(info.diagonal()["table.weight"][:, 0], expected)


@pytest.mark.parametrize(
    ("change", "labels"),
    [
        (lambda h: h[:, ::2], IDS.where(MASK.bool(), -100)),
        (lambda h: h, LABELS[:, 1:]),
        (lambda h: h.flatten(0, 1), LABELS),
    ],
)
def test_ignored_labels_that_do_not_fit_the_output_are_refused(change, labels):
    with pytest.raises(im.DataError, match="which positions count"):
        im.fisher(plain_model(), [(IDS, labels)], "categorical", forward=lambda m, b: change(m(b[0])))


@pytest.mark.parametrize("tags", [MASK, IDS % 2])
def test_a_taggers_zeros_and_ones_stay_labels(tags):
    model = hf.BertForTokenClassification(hf.BertConfig(**SMALL)).double()
    info = im.fisher(model, [(IDS, tags)], "categorical", estimator=im.Exact())
    truth = oracle.fisher(model, IDS, call=lambda m, ids: m(ids).logits)
    assert oracle.distance(oracle.flat(info.diagonal()), truth.diagonal()) < 1e-9


@pytest.mark.parametrize("batch", [(IDS, ANSWER), (IDS, ANSWER, IDS), (IDS, MASK, ANSWER, IDS)])
def test_a_mask_of_unknown_meaning_is_refused(batch):
    with pytest.raises(im.DataError, match="no mask of padding"):
        im.fisher(causal(), [batch], "categorical")


PROMPTS = {
    "prompt": (peft.PromptTuningConfig, {}, 3),
    "p_tuning": (peft.PromptEncoderConfig, {"encoder_hidden_size": 2}, 3),
    "prefix": (peft.PrefixTuningConfig, {}, 0),
}


@pytest.mark.parametrize("marks", [{}, {"labels": LABELS}, {"completion_mask": ANSWER}])
@pytest.mark.parametrize("name", PROMPTS)
def test_virtual_tokens(name, marks):
    config, options, before = PROMPTS[name]
    model = peft.get_peft_model(causal(), config(task_type="CAUSAL_LM", num_virtual_tokens=3, **options))
    check(model, PADDED | marks, slice(before + 1 if marks else max(0, before - 1), -1))


def test_empirical_follows_the_loss_of_prompt_tuning():
    model = peft.get_peft_model(
        causal(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )
    model = model.double().eval()
    info = im.fisher(model, [{"input_ids": IDS, "labels": IDS}], "categorical", estimator=im.Empirical())
    losses = torch.stack([5 * model(ids[None], labels=ids[None]).loss for ids in IDS])
    expected = oracle.jacobian(losses, [p for p in model.parameters() if p.requires_grad]).square().mean(0)
    assert oracle.distance(oracle.flat(info.diagonal()), expected) < 1e-5


def test_virtual_tokens_get_no_tags():
    config = peft.PromptTuningConfig(task_type="TOKEN_CLS", num_virtual_tokens=3)
    model = peft.get_peft_model(hf.BertForTokenClassification(hf.BertConfig(**SMALL)), config)
    check(model, PADDED | {"labels": LABELS.clamp_max(1)}, slice(5, None))


@pytest.mark.parametrize("marks", [{"labels": LABELS}, {"completion_mask": ANSWER}])
@pytest.mark.parametrize("change", [lambda h: h[:, :-1], lambda h: torch.cat([h[:, :2], h], 1)])
def test_labels_that_cannot_be_lined_up_are_not_dropped_in_silence(change, marks):
    def forward(model, batch):
        return change(model(batch["input_ids"]).logits)

    with pytest.raises(im.DataError, match="another length"):
        im.fisher(causal(), [{"input_ids": IDS} | marks], "categorical", forward=forward)


def test_an_output_that_was_cut_to_the_answer_is_accepted():
    batch = {"input_ids": IDS, "labels": IDS.where(ANSWER.bool(), -100)}
    info = im.fisher(causal(), [batch], "categorical", forward=lambda m, b: m(**b).logits[:, 1:-1])
    assert not info.notes


def test_an_answer_for_a_model_of_ones_own():
    class Own(nn.Sequential):
        def forward(self, input_ids):
            return super().forward(input_ids)

    batch = {"input_ids": IDS, "completion_mask": MASK * ANSWER}
    with pytest.raises(im.DataError, match=r"logits\[:, :-1\], answer_mask\[:, 1:\]"):
        im.fisher(Own(*plain_model()), [batch], "categorical")

    def forward(model, batch):
        return model(batch["input_ids"])[:, :-1], batch["completion_mask"][:, 1:]

    check(Own(*plain_model()), batch, slice(1, -1), call=lambda model, ids: model(ids), forward=forward)


def test_a_loss_mask_is_refused_unless_the_labels_say_the_same():
    with pytest.raises(im.DataError, match="loss_mask"):
        im.fisher(causal(), [PADDED | {"loss_mask": ANSWER}], "categorical")
    check(causal(), PADDED | {"loss_mask": ANSWER, "labels": LABELS}, slice(1, -1))


def test_a_model_that_asks_for_the_mask_gets_it():
    class Pooling(Net):
        def forward(self, input_ids, completion_mask):
            return (self.body(input_ids) * completion_mask[..., None]).sum(1)

    model, batch = Pooling(None, body=plain_model()).double(), {"input_ids": IDS, "completion_mask": ANSWER}
    info = im.fisher(model, [batch], "categorical", estimator=im.Exact())
    truth = oracle.fisher(model, IDS, call=lambda m, ids: m.body(ids)[:, 2:].sum(1))
    assert oracle.distance(oracle.flat(info.diagonal()), truth.diagonal()) < 1e-9
