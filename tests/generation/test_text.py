import pytest

import graphweld as gw
from graphweld.generation.folders import Folder
from graphweld.generation.text import Tokenizer
from tests.small_tokenizer import END, START, TEMPLATE, WORD, write_tokenizer


@pytest.fixture
def tokenizer(tmp_path):
    return lambda **config: Tokenizer(Folder("here", "", (write_tokenizer(tmp_path, **config),)))


def test_characters_come_whole_and_words_keep_their_spaces(tokenizer):
    tokens = [WORD, *"é🍣".encode(), END, WORD, WORD, *"東".encode()[:2]]
    assert list(tokenizer().pieces([START, *b"a"], tokens)) == [" word", "é", "🍣", " word", " word"]


def test_a_stray_byte_spoils_nothing_around_it(tokenizer):
    pieces = tokenizer().pieces([START, *"é".encode()], [0xFF, WORD, *"é".encode()])
    assert "".join(pieces) == "\N{REPLACEMENT CHARACTER} wordé"


@pytest.mark.parametrize("template", [TEMPLATE, [{"name": "default", "template": TEMPLATE}]])
def test_the_template_is_used_unless_switched_off(tokenizer, template):
    chatty = tokenizer(chat_template=template, eos_token="</s>")
    assert chatty.encode("hi", None) == [START, *b"[user]hi>"]
    assert chatty.encode([{"role": "system", "content": "x"}], None) == [START, *b"[system]x>"]
    assert chatty.encode("hello", False) == [START, *b"hello"]
    assert chatty.end_tokens == {END}


@pytest.mark.parametrize(
    ("template", "prompt", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "hi", "unsafe"),
        ("{{ messages.clear() }}", "hi", "unsafe"),
        ("{{ raise_exception('no system role') }}", "hi", "template failed: no system role"),
        ("{% if %}", "hi", "template failed"),
        ("{{ messages[0].content }}", "", "is empty"),
        (None, [{"role": "user", "content": "hi"}], "has no chat template"),
        (None, [1, 2], "must be a string, or a list of messages"),
        (None, "\udc80", "not valid Unicode"),
    ],
)
def test_refusals(tokenizer, template, prompt, message):
    with pytest.raises(gw.GraphweldError, match=message):
        tokenizer(chat_template=template).encode(prompt, None)
