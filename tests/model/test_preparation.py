"""However a trainer pads or packs its texts, the result is that of the texts alone."""

import copy
from functools import cache, partial

import datasets
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.functional import pad
from torch.utils.data import DataLoader

import infometric as im
from tests import oracle

TEXTS = [[3, 1, 2], [2, 3, 3, 1, 1], [1, 2], [2, 2, 1, 3]]
SMALL = {"vocab_size": 4, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 4, "max_position_embeddings": 16, "initializer_range": 0.5}
SMALL |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
BART = {"vocab_size": 4, "d_model": 4, "max_position_embeddings": 5, "init_std": 0.5, "pad_token_id": 0}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 1, f"{side}_ffn_dim": 2}


class Tagger(nn.Module):
    """It reads in both directions, and knows nothing of masks."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 3)
        self.rnn = nn.GRU(3, 2, batch_first=True, bidirectional=True)

    def forward(self, input_ids):
        return self.rnn(self.table(input_ids))[0]


class Positional(nn.Module):
    """Its absolute positions start at zero, so that only their gradients show where the tokens are."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 3)
        self.positions = nn.Parameter(torch.zeros(5, 3))

    def forward(self, input_ids, attention_mask=None):
        return self.table(input_ids) + self.positions[: input_ids.shape[1]]


MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, n_inner=4)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)),
    "rwkv": lambda: hf.RwkvForCausalLM(hf.RwkvConfig(**SMALL | {"num_hidden_layers": 2}, use_cache=False)),
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**SMALL)),
    "bart": lambda: hf.BartForConditionalGeneration(hf.BartConfig(**BART)),
    "tagger": Tagger,
    "positional": Positional,
}


@cache
def model_named(name):
    torch.manual_seed(0)
    model = MODELS[name]().double().eval()
    if name == "rwkv":
        model.rwkv.layers_are_rescaled = True  # two layers are too few for that to change a weight
        for parameter in model.parameters():
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def scored_logits(model, ids):
    output = model(ids)
    logits = getattr(output, "logits", output)
    return logits[:, :-1] if isinstance(model, hf.GenerationMixin) else logits


@cache
def truth(name, call=scored_logits):
    return oracle.fisher(model_named(name), [torch.tensor([text]) for text in TEXTS], call=call).diagonal()


def check(name, data, call=scored_logits, **options):
    info = im.fisher(model_named(name), data, "categorical", estimator=im.Exact(), **options)
    assert info.examples == len(TEXTS)
    assert oracle.distance(oracle.flat(info.diagonal()), truth(name, call)) < 1e-5  # some steps are float32
    assert not any("padd" in note for note in info.notes)


def left_padded(texts=TEXTS):
    ids = torch.stack([pad(torch.tensor(text), (5 - len(text), 0)) for text in texts])
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@pytest.mark.parametrize("name", ["gpt2", "llama", "rwkv", "bert", "positional"])
def test_left_padding_from_a_later_batch_on(name):
    check(name, [left_padded(TEXTS[1:2]), left_padded([TEXTS[0], *TEXTS[2:]])])


def test_left_padding_with_labels_for_the_padding_too():
    batch = left_padded()
    check("gpt2", [batch | {"labels": batch["input_ids"]}])
    check("gpt2", [(batch["input_ids"], batch["attention_mask"], batch["input_ids"])])


def test_left_padding_with_a_forward_function():
    def forward(model, batch):
        mask = batch["attention_mask"]
        return model(batch["input_ids"], attention_mask=mask).logits[:, :-1], mask[:, :-1] * mask[:, 1:]

    check("gpt2", [left_padded() | {"row": torch.arange(4)}], forward=forward)


def test_an_encoding_with_its_labels_in_a_tuple():
    for encoding in (left_padded(), dict(flattened())):
        labels = encoding.pop("labels", encoding["input_ids"])
        check("gpt2", [(encoding, labels)], forward=lambda model, batch: model(**batch[0]))


def test_an_encoding_among_other_items():
    for encoding in (left_padded(), dict(flattened())):
        check("gpt2", [(encoding, None, 0.5)], forward=lambda model, batch: next_tokens(model, batch[0]))
        check("gpt2", [{"text": encoding}], forward=lambda model, batch: next_tokens(model, batch["text"]))


def test_two_encodings_are_each_padded_in_their_own_way():
    def forward(model, batch):
        return sum(model(**batch[key]).logits[:, -1] for key in ("query", "passage")) / 2

    passage = {key: pad(value, (1, 0)) for key, value in left_padded().items()}
    check("gpt2", [{"query": left_padded(), "passage": passage}], last_logits, forward=forward)


def test_a_mask_in_a_tuple_that_only_forward_knows():
    model = nn.ModuleList([copy.deepcopy(model_named("gpt2"))])
    model[0].config.pad_token_id = None

    def forward(model, batch):
        return next_tokens(model[0], {"input_ids": batch[0], "attention_mask": batch[1]})

    batch = tuple(left_padded().values())
    info = im.fisher(model, [batch], "categorical", estimator=im.Exact(), forward=forward)
    assert oracle.distance(oracle.flat(info.diagonal()), truth("gpt2")) < 1e-5


def next_tokens(model, encoding):
    mask = encoding.get("attention_mask", torch.ones_like(encoding["input_ids"]))
    return model(encoding["input_ids"], attention_mask=mask).logits[:, :-1], mask[:, :-1] * mask[:, 1:]


def last_logits(model, ids):
    return model(ids).logits[:, -1]


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_left_padding_stays_where_the_last_position_is_read(name):
    check(name, [left_padded()], last_logits, forward=lambda model, batch: model(**batch).logits[:, -1])


def last_but_one(model, ids):
    return model(ids).logits[:, -2]


def read_at_index(model, batch, keys=("input_ids", "attention_mask", "position_ids")):
    logits = model(**{key: batch[key] for key in keys if key in batch}).logits
    return logits[torch.arange(len(logits)), batch["index"]] + batch["task"][:, None]


INTEGERS = {"task": torch.tensor([1, 2, 3, 4]), "index": torch.full((4,), 3)}


def test_left_padding_does_not_move_under_an_index():
    check("gpt2", [left_padded() | INTEGERS], last_but_one, forward=read_at_index)


def at_fixed_length(model, batch):
    mask = batch["attention_mask"].view(-1, 5)
    return model(batch["input_ids"], attention_mask=mask).logits[:, :-1], mask[:, :-1] * mask[:, 1:]


@pytest.mark.parametrize(
    ("forward", "call"),
    [
        (partial(read_at_index, keys=("input_ids", "attention_mask")), last_but_one),
        (at_fixed_length, scored_logits),
    ],
)
def test_left_padding_that_must_stay_without_position_ids_suits_only_relative_positions(forward, call):
    check("llama", [left_padded() | INTEGERS], call, forward=forward)
    with pytest.raises(im.DataError, match="padded on the left"):
        im.fisher(model_named("gpt2"), [left_padded() | INTEGERS], "categorical", forward=forward)


def test_left_padding_with_weights_from_a_loss_mask():
    batch = left_padded()
    batch["loss_mask"] = pad(batch["attention_mask"][:, :-1], (0, 1)).double()
    check("gpt2", [batch], forward=lambda m, b: m(b["input_ids"]), weights=lambda b: b["loss_mask"])


def test_left_padding_does_not_hide_a_fault_in_forward():
    with pytest.raises(KeyError, match="tokens"):
        im.fisher(model_named("gpt2"), [left_padded()], "categorical", forward=lambda m, b: m(b["tokens"]))


def test_left_padding_that_cannot_be_undone_is_refused():
    with pytest.raises(im.DataError, match="padded on the left"):
        im.fisher(
            model_named("tagger"), [left_padded()], "categorical", forward=lambda m, b: m(b["input_ids"])
        )


def seq2seq_batch(model, with_decoder_inputs):
    """As DataCollatorForSeq2Seq makes it, if the tokenizer pads on the left."""
    labels = left_padded(TEXTS[::-1])["input_ids"]
    batch = left_padded() | {"labels": labels.where(labels > 0, -100)}
    if with_decoder_inputs:
        batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(batch["labels"])
    return batch


def test_targets_that_are_padded_on_the_left():
    model = model_named("bart")
    pairs = [torch.tensor([[*source, 0, *target]]) for source, target in zip(TEXTS, TEXTS[::-1], strict=True)]

    def call(model, pair):
        end = int(pair.argmin())
        return model(pair[:, :end], labels=pair[:, end + 1 :].contiguous()).logits

    expected = oracle.fisher(model, pairs, call=call).diagonal()
    for with_decoder_inputs in (False, True):
        batch = seq2seq_batch(model, with_decoder_inputs)
        info = im.fisher(model, [batch], "categorical", estimator=im.Exact())
        assert oracle.distance(oracle.flat(info.diagonal()), expected) < 1e-5


def test_a_decoders_prompt_is_no_padding():
    model = model_named("bart")
    ids, inputs = torch.tensor([[1, 2]]), torch.tensor([[2, 3, 1, 1]])
    batch = {"input_ids": ids, "decoder_input_ids": inputs, "labels": torch.tensor([[-100, -100, 1, 3]])}
    info = im.fisher(model, [batch], "categorical", estimator=im.Exact())
    expected = oracle.fisher(model, ids, call=lambda m, x: m(x, decoder_input_ids=inputs).logits[:, 2:])
    assert oracle.distance(oracle.flat(info.diagonal()), expected.diagonal()) < 1e-5


def test_multiple_choices_may_have_left_padding_only_if_it_changes_nothing():
    batch = {key: value.view(2, 2, 5) for key, value in left_padded().items()}
    bert = hf.BertForMultipleChoice(hf.BertConfig(**SMALL))
    with pytest.raises(im.DataError, match="padded on the left"):
        im.fisher(bert, [batch], "categorical")
    xlnet = hf.XLNetForMultipleChoice(hf.XLNetConfig(vocab_size=4, d_model=4, n_layer=1, n_head=2, d_inner=4))
    assert im.fisher(xlnet, [batch], "categorical", params="logits_proj.*").examples == 2


def test_a_mask_with_gaps_marks_missing_values_and_moves_nothing():
    model, ids = model_named("positional"), torch.tensor([[1, 2, 3, 1], [2, 2, 1, 3]])
    mask = torch.tensor([[0, 1, 0, 1], [0, 0, 1, 1]])
    info = im.fisher(model, [{"input_ids": ids, "attention_mask": mask}], "gaussian", estimator=im.Exact())
    assert info.diagonal()["positions"][:, 0].tolist() == [0, 0.5, 0.5, 1, 0]


def flattened(**options):
    return hf.DataCollatorWithFlattening(**options)([{"input_ids": text} for text in TEXTS])


TWO_ROWS = {"input_ids": torch.tensor([TEXTS[0] + TEXTS[1], TEXTS[2] + TEXTS[3] + [0, 0]])}
POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 0, 1, 2, 3, 0, 0]])
NUMBERS = torch.tensor([[1, 1, 1, 2, 2, 2, 2, 2], [1, 1, 2, 2, 2, 2, 0, 0]])
BLOCKS = (NUMBERS[:, :, None] == NUMBERS[:, None]).tril()[:, None]
PACKED = {
    "position_ids": TWO_ROWS | {"position_ids": POSITIONS},
    "seq_lengths": TWO_ROWS | {"seq_lengths": [[3, 5], [2, 4]]},
    "seq_lengths_from_a_loader": torch.utils.data.default_collate(
        [{"input_ids": flattened()["input_ids"][0], "seq_lengths": [3, 5, 2, 4]}]
    ),
    "cu_seq_lens": flattened(return_position_ids=False, return_flash_attn_kwargs=True),
    "seq_idx": flattened(return_position_ids=False, return_seq_idx=True),
    "numbered_mask": TWO_ROWS | {"attention_mask": NUMBERS},
    "block_mask": TWO_ROWS | {"position_ids": POSITIONS, "attention_mask": BLOCKS},
}


@pytest.mark.parametrize("form", PACKED)
def test_ways_to_mark_packed_texts(form):
    check("gpt2", [PACKED[form]])


@pytest.mark.parametrize("name", ["llama", "rwkv", "tagger"])
def test_packed_texts_in_other_architectures(name):
    check(name, [PACKED["position_ids"]])


def test_a_forward_function_may_read_the_boundaries():
    def forward(model, batch):
        assert batch["cu_seq_lens_q"][-1] == batch["input_ids"].shape[1]
        return model(**batch)

    check("llama", [flattened(return_flash_attn_kwargs=True)], forward=forward)


def test_the_empirical_fisher_squares_each_packed_texts_gradient():
    model = model_named("gpt2")
    info = im.fisher(model, [flattened()], "categorical", estimator=im.Empirical())
    ids = [torch.tensor([text]) for text in TEXTS]
    losses = torch.stack([model(text, labels=text).loss * (text.numel() - 1) for text in ids])
    expected = oracle.jacobian(losses, list(model.parameters())).square().mean(0)
    assert oracle.distance(oracle.flat(info.diagonal()), expected) < 1e-5


def test_unpacked_batches_are_no_larger_than_the_packed_one():
    sizes = []
    row = {"input_ids": torch.ones(1, 15, dtype=torch.long), "seq_lengths": [[7, 2, 2, 2, 2]]}
    model = model_named("gpt2")
    with model.lm_head.register_forward_hook(lambda _, __, output: sizes.append(output.shape[:2].numel())):
        assert im.fisher(model, [row], "categorical", params="*ln_f*").examples == 5
    assert max(sizes) <= 15


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"seq_lengths": [[3, 6], [2, 4]]}, "9 tokens in all"),
        ({"cu_seq_lens_q": torch.tensor([0, 3, 10, 16])}, "do not fit"),
        ({"position_ids": POSITIONS, "pixel_values": torch.ones(3, 7)}, "'pixel_values'"),
    ],
)
def test_a_packed_row_that_cannot_be_split_is_refused(entries, cause):
    with pytest.raises(im.DataError, match=cause):
        im.fisher(model_named("gpt2"), [TWO_ROWS | entries], "categorical")


def test_the_optimizer_observes_packed_texts_apart():
    def metric(batches):
        torch.manual_seed(0)
        model = Tagger().double()
        optimizer = im.optim.NaturalGradient(
            model, "categorical", structure="diagonal", estimator=im.Exact(), reduction="sum"
        )
        for batch in batches:
            optimizer.observe(batch)
        model(torch.tensor([TEXTS[0]])).sum().backward()
        optimizer.step()
        return oracle.flat(optimizer.metric.diagonal())

    assert oracle.distance(metric([PACKED["position_ids"]]), truth("tagger")) < 1e-9


RECORDS = [{"input_ids": text} for text in TEXTS]
UNPADDED = {
    "lists": lambda: TEXTS,
    "records": lambda: [record | {"labels": record["input_ids"], "text": "unused"} for record in RECORDS],
    "tokenizer_output": lambda: {"input_ids": TEXTS, "attention_mask": [[1] * len(text) for text in TEXTS]},
    "data_set": lambda: datasets.Dataset.from_list(RECORDS),
    "tensors": lambda: torch.utils.data.Subset([torch.tensor(text) for text in TEXTS], range(4)),
    "generator": lambda: iter(RECORDS),
    "packed_data_set": lambda: datasets.Dataset.from_list(
        [{"input_ids": a + b, "seq_lengths": [len(a), len(b)]} for a, b in (TEXTS[:2], TEXTS[2:])]
    ),
}


@pytest.mark.parametrize("form", UNPADDED)
def test_token_lists_of_unequal_length(form):
    check("gpt2", UNPADDED[form]())


@pytest.mark.parametrize(("name", "data"), [("bert", RECORDS), ("tagger", RECORDS), ("tagger", TEXTS)])
def test_token_lists_are_padded_only_if_the_model_ignores_that(name, data):
    check(name, data)


def test_token_lists_of_equal_length_are_not_transposed():
    model, ids = model_named("tagger"), torch.tensor([[1, 2, 3], [3, 3, 1]])
    info = im.fisher(
        model, torch.utils.data.Subset(ids.tolist(), range(2)), "categorical", estimator=im.Exact()
    )
    assert oracle.distance(oracle.flat(info.diagonal()), oracle.fisher(model, ids).diagonal()) < 1e-9

    loader = DataLoader([{"input_ids": row} for row in ids.tolist()], batch_size=2)
    with pytest.raises(im.DataError, match="Pass the data set itself"):
        im.fisher(model, loader, "categorical")


@pytest.mark.cuda
def test_masks_on_an_accelerator():
    model = copy.deepcopy(model_named("gpt2")).cuda()
    ids = torch.tensor([TEXTS[0] + [0]])
    batches = [{"input_ids": ids, "attention_mask": (ids > 0).long()}, left_padded(TEXTS[1:])]
    batches = [{key: value.cuda() for key, value in batch.items()} for batch in batches]
    info = im.fisher(model, batches, "categorical", estimator=im.Exact())
    assert oracle.distance(oracle.flat(info.diagonal()).cpu(), truth("gpt2")) < 1e-5


def test_a_distributed_sampler_gives_each_example_once():
    model, inputs = nn.Linear(2, 1), torch.randn(10, 2)
    samplers = [torch.utils.data.DistributedSampler(inputs, 4, rank) for rank in range(4)]
    shards = [im.fisher(model, DataLoader(inputs, 2, sampler=sampler), "gaussian") for sampler in samplers]
    total = sum(shard.examples * shard.diagonal()["weight"][0] for shard in shards)
    torch.testing.assert_close(total, inputs.square().sum(0))
