"""Tiny Hugging Face models with random weights, padded batches and their default attention."""

import pytest
import torch
import transformers as hf

import infometric as im
from tests import oracle
from tests.zoo import Net

LENGTHS = [4, 2, 3, 4]
SMALL = {"vocab_size": 7, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 4, "max_position_embeddings": 8, "initializer_range": 0.5}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}


def gpt2(head=hf.GPT2LMHeadModel):
    return head(hf.GPT2Config(**SMALL, **TOKENS, n_inner=4))


def padded(left=False):
    mask = (torch.arange(4) < torch.tensor(LENGTHS)[:, None]).long()
    mask = mask.flip(1) if left else mask
    return {"input_ids": torch.randint(1, 7, (4, 4)) * mask, "attention_mask": mask}


def check(model, batch, examples, call, tolerance=1e-9, **options):
    model = model.double()
    info = im.fisher(model, [batch], "categorical", estimator=im.Exact(), **options)
    truth = oracle.fisher(model, examples, call=call)
    assert oracle.distance(oracle.flat(info.diagonal()), truth.diagonal()) < tolerance
    assert not any("general" in path for path in info.paths.values())


def unpadded(batch):
    return [
        ids[mask.bool()][None] for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]


@pytest.mark.parametrize(
    "build",
    [
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**SMALL, num_labels=4)),
        lambda: hf.BertForTokenClassification(hf.BertConfig(**SMALL, num_labels=3)),
        lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)),
        lambda: hf.DistilBertForSequenceClassification(hf.DistilBertConfig(**SMALL, hidden_dim=4)),
        lambda: gpt2(hf.GPT2ForSequenceClassification),
    ],
)
def test_padding_changes_nothing(build):
    batch = padded()
    check(build(), hf.BatchEncoding(batch), unpadded(batch), lambda model, ids: model(ids).logits)


def test_a_causal_model_scores_all_but_its_last_token():
    batch = padded()
    check(gpt2(), batch, unpadded(batch), lambda model, ids: model(ids).logits[:, :-1])


def test_left_padding():
    batch, model = padded(left=True), hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, **TOKENS))
    # Its norms and rotations are computed in float32, whatever the weights' type.
    check(model, batch, unpadded(batch), lambda model, ids: model(ids).logits[:, :-1], tolerance=1e-5)


def test_a_causal_models_labels_choose_the_positions():
    ids = torch.randint(1, 7, (3, 4))
    labels = ids.clone()
    labels[:, :2] = -100
    check(gpt2(), {"input_ids": ids, "labels": labels}, ids, lambda model, ids: model(ids).logits[:, 1:3])


def test_a_masked_models_labels_choose_the_positions():
    ids = torch.randint(1, 7, (3, 4))
    batch = {"input_ids": ids, "labels": ids.where(torch.arange(4) == 2, -100)}
    check(hf.BertForMaskedLM(hf.BertConfig(**SMALL)), batch, ids, lambda model, ids: model(ids).logits[:, 2])


def test_an_encoder_decoder_is_teacher_forced():
    config = hf.T5Config(
        vocab_size=7, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    batch = padded() | {"labels": torch.tensor([[3, 4, -100, -100]]).expand(4, 4)}
    check(
        hf.T5ForConditionalGeneration(config),
        batch,
        unpadded(batch),
        lambda model, ids: model(ids, labels=torch.tensor([[3, 4]])).logits,
        tolerance=1e-5,  # its norms are computed in float32
    )


def test_a_vision_transformer():
    model = hf.ViTForImageClassification(hf.ViTConfig(**SMALL, image_size=4, patch_size=2, num_labels=3))
    images = torch.randn(5, 3, 4, 4, dtype=torch.float64)
    check(model, {"pixel_values": images}, images, lambda model, image: model(image).logits)


def test_empirical_matches_the_models_own_loss():
    model, batch = gpt2().double().eval(), padded()
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"].bool(), -100)
    info = im.fisher(model, [batch], "categorical", estimator=im.Empirical())
    losses = torch.stack([model(ids, labels=ids).loss * (ids.numel() - 1) for ids in unpadded(batch)])
    expected = oracle.jacobian(losses, list(model.parameters())).square().mean(0)
    assert oracle.distance(oracle.flat(info.diagonal()), expected) < 1e-5  # the loss is in float32


@pytest.mark.parametrize("kept", [slice(None, -1), slice(-1, None)])
def test_logits_that_forward_has_cut_are_not_shifted_again(kept):
    def call(model, ids):
        return model(ids).logits[:, kept]

    ids = torch.randint(1, 7, (3, 4))
    check(gpt2(), ids, ids, call, forward=call)


def test_padding_that_does_not_line_up_is_refused():
    with pytest.raises(im.ShapeError, match="lines up"):
        im.fisher(gpt2(), [padded()], "categorical", forward=lambda m, batch: m(**batch).logits[:, :-1])


def test_a_pooled_head_on_a_causal_model_keeps_all_its_targets():
    model = Net(lambda m, ids: m.head(m.body(ids).logits.mean(1)), body=gpt2(), head=torch.nn.Linear(7, 4))
    info = im.fisher(model, torch.randint(7, (3, 4)), "gaussian", estimator=im.Exact())
    assert info.diagonal()["head.bias"].tolist() == pytest.approx([1, 1, 1, 1])


SEQ2SEQ = {"vocab_size": 7, "d_model": 4, "max_position_embeddings": 8, "decoder_start_token_id": 1} | TOKENS
for side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 4}


@pytest.mark.parametrize(
    "build",
    [
        lambda: hf.BartForCausalLM(hf.BartConfig(**SEQ2SEQ)),
        lambda: hf.M2M100ForConditionalGeneration(hf.M2M100Config(**SEQ2SEQ)),
        lambda: hf.XLMWithLMHeadModel(hf.XLMConfig(vocab_size=7, emb_dim=4, n_layers=1, n_heads=2)),
    ],
)
def test_labels_are_read_as_the_models_own_loss_reads_them(build):
    model, ids, labels = build().double().eval(), torch.randint(3, 7, (3, 4)), torch.randint(3, 7, (3, 4))
    info = im.fisher(model, [{"input_ids": ids, "labels": labels}], "categorical", estimator=im.Empirical())
    losses = torch.stack([4 * model(ids[i, None], labels=labels[i, None]).loss for i in range(3)])
    expected = oracle.jacobian(losses, list(model.parameters())).square().mean(0)
    assert oracle.distance(oracle.flat(info.diagonal()), expected) < 1e-5
