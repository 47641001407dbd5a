"""Which text a chat becomes, and which of it is scored, with a small template for each habit of real ones.

The tokenizer has a token for each byte. In the expected texts, what is scored stands between [[ and ]].
"""

import json
from datetime import datetime
from functools import cache
from itertools import groupby

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import infometric as im
from infometric.hf.marks import MarkedChat
from tests.hf.tiny import chat


@cache
def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces.decoder = decoders.ByteLevel()
    pieces.add_special_tokens(["<s>", "<end>", "<stop>", "<call>", "</call>", "<result>", "<user>", "<bot>"])
    pieces.add_tokens(["<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="</s>")


def shown(template, messages, **record):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    [batch] = im.text_batches([{"messages": messages, **record}], tokenizer)
    pairs = zip(batch["input_ids"][0].tolist(), batch["labels"][0].tolist(), strict=True)
    text = ""
    for scored, run in groupby(pairs, key=lambda pair: pair[1] != -100):
        piece = tokenizer.decode([token for token, _ in run])
        text += f"[[{piece}]]" if scored else piece
    return text


def turns(body, end="</s>"):
    return f"{{% for m in messages %}}<s>{{{{ m.role }}}}:{body}{end}{{% endfor %}}"


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def answer(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def calling(content="", arguments=None, **keys):
    function = {"name": "f", "arguments": {"x": 1} if arguments is None else arguments}
    return answer(content, tool_calls=[{"id": "123", "type": "function", "function": function}], **keys)


def result(content):
    return {"role": "tool", "content": content, "tool_call_id": "123"}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


PLAIN = turns("{{ m.content }}")
CALL = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
CALLED = '<call>{"name": "f", "arguments": {"x": 1}}</call>'


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ m.content }}", "<s>user:user </s><s>assistant:[[ user </s>]]"),
        ("{{ m.content | trim }}\n", "<s>user:user\n</s><s>assistant:[[user\n</s>]]"),
        ("{{ m.content | upper | tojson }}", '<s>user:"USER "</s><s>assistant:"[[ USER "</s>]]'),
        (
            "{{ '<think>' if loop.last }}{{ m.content }}",
            "<s>user:user </s><s>assistant:<think>[[ user </s>]]",
        ),
        ("{{ m.content[:4] }}", "<s>user:user</s><s>assistant:[[ use</s>]]"),
        (
            "{% if loop.last %}{% generation %}>{% endgeneration %}{% endif %}{{ m.content }}",
            "<s>user:user </s><s>assistant:[[>]] user </s>",
        ),
    ],
    ids=["as-it-is", "trimmed", "escaped", "filler", "shortened", "tagged"],
)
def test_an_answer_is_found_however_it_is_printed(body, expected):
    assert shown(turns(body), chat("user ", " user ")) == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            turns("{{ m.content }}", "{{ '<stop>' if loop.last else '<end>' }}\n"),
            "<s>user:a<end>\n<s>assistant:[[b<end>]]\n<s>user:c<end>\n<s>assistant:[[d<stop>]]\n",
        ),
        (
            "{% for m in messages %}{{ loop.cycle('<user>', '<bot>') }}{{ m.content }}{% endfor %}",
            "<user>a<bot>[[b<user>]]c<bot>[[d]]",
        ),
        (
            turns("{{ m.content }}", "<end>!</s>") + "<s>assistant:",
            "<s>user:a<end>!</s><s>assistant:[[b<end>!</s>]]<s>user:c<end>!</s>"
            "<s>assistant:[[d<end>!</s>]]<s>assistant:",
        ),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}",
            "user: a\n\nassistant: [[b]]\n\nuser: c\n\nassistant: [[d]]\n\n",
        ),
    ],
    ids=["another-last-token", "next-speaker", "header-at-the-end", "no-token"],
)
def test_the_token_that_ends_a_turn_is_scored(template, expected):
    assert shown(template, chat("a", "b", "c", "d")) == expected


def test_reasoning_that_is_kept_only_in_the_last_turn():
    body = (
        "{% set reasoning, _, text = m.content.rpartition('</think>') %}"
        "{% if loop.last %}<think>{{ m.analysis or reasoning.split('<think>')[-1] }}</think>{% endif %}"
        "{{ text }}"
    )
    expected = "<s>user:a</s><s>assistant:[[b</s>]]<s>user:c</s><s>assistant:<think>[[s</think>d</s>]]"
    in_keys = [user("a"), answer("b", analysis="r"), user("c"), answer("d", analysis="s")]
    assert shown(turns(body), in_keys) == expected
    assert shown(turns(body), chat("a", "<think>r</think>b", "c", "<think>s</think>d")) == expected


@pytest.mark.parametrize(
    ("content", "expected"), [("", "</s>"), (" ", "[[ </s>]]"), ("b</s>", "[[b</s>]]</s>")]
)
def test_an_answer_that_is_blank_or_ends_itself(content, expected):
    assert shown(PLAIN, chat("a", content, "c", "d")).startswith(f"<s>user:a</s><s>assistant:{expected}<s>")


def test_an_answer_that_is_trimmed_to_nothing_ends_with_its_turn():
    template = turns("{{ m.content | trim }}", "<end>\n")
    assert shown(template, chat("a", " ", "c")) == "<s>user:a<end>\n<s>assistant:[[<end>]]\n<s>user:c<end>\n"


def test_an_answer_of_which_only_the_middle_is_printed():
    template = turns("{{ m.content.split('|')[1] if '|' in m.content else m.content }}")
    assert shown(template, chat("a", "r|bb|s", "c")) == "<s>user:a</s><s>assistant:[[bb</s>]]<s>user:c</s>"
    dropping = PLAIN.replace("in messages", "in messages if '|' not in m.content")
    assert shown(dropping, chat("a", "r|b", "c", "d")) == "<s>user:a</s><s>user:c</s><s>assistant:[[d</s>]]"


def test_digits_in_a_text_are_not_taken_for_marks():
    digits = f"{MarkedChat([], str).spare_mark[:-1]}5"
    assert shown(PLAIN, chat(digits, "b")) == f"<s>user:{digits}</s><s>assistant:[[b</s>]]"
    assert shown(PLAIN, chat("a", digits)) == f"<s>user:a</s><s>assistant:[[{digits}</s>]]"


def test_a_result_of_numbers_ends_a_call_that_has_no_end_token():
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{{ m.tool_calls[0].function.name if m.tool_calls }}"
        "{{ raise_exception('no result') if m.tool_calls and loop.last }}{{ '</s>' if not m.tool_calls }}"
        "{% endfor %}"
    )
    expected = "user:a</s>assistant:[[f]]tool:{'t': 1.5}</s>assistant:[[b</s>]]"
    assert shown(template, [user("a"), calling(), result({"t": 1.5}), answer("b")]) == expected


def test_an_answer_may_be_nothing_but_reasoning():
    messages = [user("a"), {"role": "assistant", "thinking": "r"}]
    assert shown(turns("{{ m.thinking }}{{ m.content }}"), messages).endswith("assistant:[[r</s>]]")


def test_a_template_that_reads_the_ends_of_a_text():
    body = "{{ '!' if m.content.startswith('<') and m.content.endswith('>') }}{{ m.content }}"
    expected = "<s>user:!<a></s><s>assistant:[[b</s>]]<s>user:c</s><s>assistant:[[!<d></s>]]"
    assert shown(turns(body), chat("<a>", "b", "c", "<d>")) == expected


def test_the_speakers_name_is_part_of_the_header():
    template = turns("{{ m.name }}:{{ m.content }}")
    assert shown(template, [user("a", name="Al"), answer("b", name="Bo")]).endswith("assistant:Bo:[[b</s>]]")


def test_a_records_other_keys_reach_the_template():
    template = "{{ effort }}{{ '!' if think }}{{ documents[0].text }}{{ namespace(n=1).n }}" + PLAIN
    expected = "low!doc1<s>user:a</s><s>assistant:[[b</s>]]"
    documents = [{"text": "doc"}]
    reserved = {"namespace": "x", "chat_template": "x", "tokenize": True}
    assert (
        shown(template, chat("a", "b"), effort="low", think=True, documents=documents, **reserved) == expected
    )

    in_cells = {"chat_template_kwargs": '{"effort": "low"}', "documents": json.dumps(documents)}
    assert shown(template, chat("a", "b"), think="TRUE", **in_cells) == expected
    assert shown(template, chat("a", "b"), think="false", **in_cells) == expected.replace("!", "")


def test_a_template_that_demands_a_call_before_each_result():
    demand = (
        "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}"
        "{{ raise_exception('bad id') if m.role == 'tool' and m.tool_call_id | length != 3 }}"
    )
    messages = [user("a"), calling("b"), result("r"), calling(), result("s"), answer("c")]
    assert shown(turns(demand + "{{ m.content }}" + CALL), messages) == (
        f"<s>user:a</s><s>assistant:[[b{CALLED}</s>]]<s>tool:r</s>"
        f"<s>assistant:[[{CALLED}</s>]]<s>tool:s</s><s>assistant:[[c</s>]]"
    )


@pytest.mark.parametrize("content", ["r", "", 42, {"t": 42}], ids=["text", "empty", "number", "dict"])
@pytest.mark.parametrize("embedded", [False, True])
def test_a_result_inside_the_assistants_turn_is_not_scored(content, embedded):
    results = "m.tool_responses or messages[loop.index:][:1] | selectattr('role', 'eq', 'tool')"
    template = turns(
        CALL + f"{{% for r in {results} %}}<result>{{{{ r.content }}}};{{% endfor %}}{{{{ m.content }}}}"
    )
    template = template.replace("in messages %}", "in messages %}{% if m.role != 'tool' %}")
    template = template.removesuffix("{% endfor %}") + "{% endif %}{% endfor %}"
    messages = (
        [calling("b", tool_responses=[{"content": content}])] if embedded else [calling("b"), result(content)]
    )
    expected = f"<s>user:a</s><s>assistant:[[{CALLED}]]<result>{content};[[b</s>]]"
    assert shown(template, [user("a"), *messages]) == expected


@pytest.mark.parametrize("tagged", [False, True])
def test_a_template_that_cannot_end_with_a_call_and_prints_none_of_it(tagged):
    body = "{{ 'call</s>' + messages[loop.index].content if m.tool_calls else m.content }}</s>"
    if tagged:
        generated = "{% generation %}" + body + "{% endgeneration %}"
        body = "{% if m.role == 'user' %}" + body + "{% else %}" + generated + "{% endif %}"
    template = f"{{% for m in messages if m.role != 'tool' %}}<s>{{{{ m.role }}}}:{body}{{% endfor %}}"
    expected = "<s>user:a</s><s>assistant:[[call</s>]]r</s><s>assistant:[[b</s>]]"
    assert shown(template, [user("a"), calling(), result("r"), answer("b")]) == expected


def test_a_call_ends_with_its_own_token_and_not_with_the_results_header():
    body = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.id if not is_last }}<call>{% endfor %}"
    template = turns(
        "{% set is_last = loop.last %}" + body + "{{ m.content }}", "{{ '<end>' if not m.tool_calls }}"
    )
    expected = "<s>user:a<end><s>assistant:[[f123<call>]]<s>tool:42<end>"
    assert shown(template, [user("a"), calling(), result(42)]) == expected


def test_arguments_are_given_as_the_template_takes_them():
    messages = [user("a"), calling(arguments='{"x":1}')]
    assert shown(turns("{{ m.content }}" + CALL), messages).endswith(f"[[{CALLED}</s>]]")
    as_string = "{{ m.content }}{% for c in m.tool_calls %}{{ 'f' + c.function.arguments }}{% endfor %}"
    assert shown(turns(as_string), messages).endswith('[[f{"x":1}</s>]]')
    assert shown(turns(as_string), [user("a"), calling(arguments="1 +")]).endswith("[[f1 +</s>]]")


def test_tools_and_calls_that_a_template_would_drop_are_written_as_json():
    messages, tools = [user("a"), calling()], [{"name": "f"}]
    rest = '<s>user:a</s><s>assistant:[[{"name": "f", "arguments": {"x": 1}}</s>]]'
    assert shown(PLAIN, messages, tools=tools) == '<s>system:{"name": "f"}</s>' + rest
    no_system = "{{ raise_exception('no') if messages[0].role == 'system' }}" + PLAIN
    assert shown(no_system, messages, tools=tools) == rest


@pytest.mark.parametrize(
    ("body", "content", "expected"),
    [
        ("{{ m.content }}", parts("b", "c"), "bc"),
        ("{{ '' + m.content }}", parts("b", "c"), "bc"),
        ("{% for p in m.content %}{{ p.text }}.{% endfor %}", parts("b", "c"), "b.c."),
        ("{% for p in m.content | selectattr('type', 'eq', 'text') %}{{ p.text }}{% endfor %}", "b", "b"),
        (
            "{{ m.reasoning_content }}{{ m.content }}",
            [{"type": "thinking", "thinking": "r"}, *parts("b")],
            "rb",
        ),
        (
            "{% for p in m.content %}{{ p.thinking if p.type == 'thinking' else p.text }}{% endfor %}",
            [{"type": "thinking", "thinking": "r"}, *parts("b")],
            "rb",
        ),
    ],
    ids=["printed", "joined", "parts", "needs-parts", "reasoning-key", "reasoning-part"],
)
def test_content_is_given_as_the_template_takes_it(body, content, expected):
    text = shown(turns(body), [user(parts("a")), answer(content)])
    assert text.startswith("<s>user:a")
    assert text.endswith(f"<s>assistant:[[{expected}</s>]]")


def test_parts_that_a_template_would_skip_are_given_under_its_keys():
    texts = "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"
    body = "{{ m.reasoning_content }}{{ m.content if m.content is string }}" + texts + CALL
    call = {"type": "tool_call", "value": json.dumps({"name": "f", "arguments": {"x": 1}})}
    content = [{"type": "reasoning", "text": "r"}, *parts("b"), call]
    assert shown(turns(body), [user("a"), answer(content)]).endswith(f"[[rb{CALLED}</s>]]")


def test_a_result_that_only_looks_like_parts_and_one_among_an_answers_parts():
    listing = [{"type": "file", "name": "n"}]
    assert f"tool:{listing}</s>" in shown(PLAIN, [*chat("a", "b"), result(listing)])

    content = [*parts("b"), {"type": "tool_result", "text": "r"}, *parts("c")]
    template = turns("{% for p in m.content %}{{ p.text }}{% endfor %}")
    assert shown(template, [user(parts("a")), answer(content)]).endswith("assistant:[[b]]r[[c</s>]]")


def test_roles_that_only_some_templates_know():
    messages = [{"role": "developer", "content": "d"}, {"role": "narrator", "content": "n"}, *chat("a", "b")]
    assert shown(PLAIN, messages).startswith("<s>system:d</s><s>narrator:n</s>")
    assert shown(PLAIN + "{{ '' if role == 'developer' }}", messages).startswith("<s>developer:d</s>")


def test_messages_that_a_template_leaves_out(caplog):
    template = PLAIN.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    with caplog.at_level("INFO", "infometric"):
        assert shown(template, [result("r"), *chat("a", "b")]) == "<s>user:a</s><s>assistant:[[b</s>]]"
    assert "The chat template leaves out some messages." in caplog.messages

    for prompt in ({"role": "Customer", "content": "a"}, {"role": "user", "says": "a"}):
        with pytest.raises(im.DataError, match="row 1: the model's chat template leaves out the prompt"):
            shown(template, [prompt, answer("b")])


def test_any_error_of_a_template_names_the_row():
    with pytest.raises(im.DataError, match="row 1: the model's chat template refuses this chat"):
        shown(turns("{{ m.content + 1 }}"), chat("a", "b"))


def test_a_long_chat_is_not_rendered_again_for_each_turn(monkeypatch):
    calls = []
    render = transformers.PreTrainedTokenizerBase.apply_chat_template
    counted = lambda *arguments, **keywords: calls.append(1) or render(*arguments, **keywords)  # noqa: E731
    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "apply_chat_template", counted)
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    assert shown(template, chat(*"ab" * 501)) == "a</s>[[b</s>]]" * 501
    assert len(calls) < 50


def test_the_date_stays_the_same_when_the_data_is_read_again():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%Y %f') }}" + PLAIN
    batches = im.text_batches([chat("a", "b")], tokenizer)
    first, second = (tokenizer.decode(batch["input_ids"][0]) for batch in [*batches, *batches])
    assert first == second
    assert int(first[:4]) >= datetime.now().year - 1
