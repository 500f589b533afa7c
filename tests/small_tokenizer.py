"""A tokenizer with a token for each byte, in SentencePiece's manner, and a chat template."""

import json

START, END, SPACE, WORD = 256, 257, 258, 259
TEMPLATE = """{{ bos_token }}{% for message in messages %}
  {% generation %}[{{ message.role }}]{{ message.content }}{% endgeneration %}
{% endfor %}{% if add_generation_prompt %}>{% endif %}"""


def write_tokenizer(folder, **config):
    words = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>", "▁", "▁word"]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    text, start = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<s>", "type_id": 0}}
    description = {
        "version": "1.0",
        "truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        "added_tokens": [{"id": token, "content": words[token]} | flags for token in (START, END)],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {
            "type": "BPE",
            "vocab": {word: n for n, word in enumerate(words)},
            "merges": [],
            "byte_fallback": True,
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "<s>"}} | config))
    return folder
