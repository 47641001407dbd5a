"""Finding the answers in a rendered chat, with a byte-level tokenizer and several kinds of template."""

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from infometric.data.chats import Chat
from infometric.hf.templates import ChatEncoder
from tests.hf.tiny import chat

CALL = {"type": "function", "function": {"name": "f"}}
TURNS = "{% for m in messages %}<s>{{ m.role }}\n#</s>\n{% endfor %}"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ m.content }}", 'user </s>{"name": "f"}</s>assistant</s>'),
        (
            " {{ m.content | trim }} {{ m.tool_calls[0].function.name if m.tool_calls }}",
            " user </s> f</s> assistant </s>",
        ),
        ("{{ '<think>' if loop.last }}{{ m.content }}", 'user </s>{"name": "f"}</s>assistant</s>'),
        (
            "{% if m.role == 'assistant' %}{% generation %}<s>{% endgeneration %}{% endif %}{{ m.content }}",
            "<s><s><s>",
        ),
    ],
)
def test_answers_are_found_whatever_they_say_and_however_they_are_rendered(body, expected):
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    pieces.train_from_iterator(["user user assistant assistant"], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = TURNS.replace("#", body)
    messages = chat("user ", "user ", "call", "", "assistant", "assistant")
    messages[3]["tool_calls"] = [CALL]
    labels = ChatEncoder(tokenizer, False, None)(Chat("chat", messages, [1, 3, 5], []))["labels"]
    scored = tokenizer.convert_ids_to_tokens([label for label in labels if label != -100])
    assert "".join(scored).replace("Ġ", " ") == expected
