import json

import onnx
import pytest

import graphweld as gw
from graphweld.cli import main
from graphweld.generation.guessing import GUESSED, Guesser
from tests.peer import as_proto, peer_session
from tests.small_decoder import CONTEXT, decoder, first_feeds, write_decoder
from tests.small_tokenizer import START, TEMPLATE, write_tokenizer

PROMPT = "abcabcabcabc"


def write(folder, model, **config):
    return write_tokenizer(write_decoder(folder, model), **config)


def greedy_by_peer(model, count):
    session, tokens = peer_session(model), [START, *PROMPT.encode()]
    for _ in range(count):
        tokens.append(int(session.run(["logits"], first_feeds(tokens))[0][0, -1].argmax()))
    return tokens[-count:]


def finished(generation):
    list(generation)
    return generation


@pytest.fixture
def guess_from(monkeypatch):
    """Guesses a known continuation, with a mistake that moves from guess to guess."""

    def install(truth):
        def guess(self, tokens):
            ahead = [*truth[len(tokens) :], *[0] * GUESSED][:GUESSED]
            return [token ^ (at == len(tokens) % 5) for at, token in enumerate(ahead)]

        monkeypatch.setattr(Guesser, "guess", guess)

    return install


@pytest.mark.parametrize("last_only", [False, True])
def test_guessing_changes_neither_greedy_nor_sampled_tokens(tmp_path, guess_from, last_only):
    folder = write(tmp_path, decoder(last_only))
    plain, guessing = gw.LanguageModel(folder, guess="never"), gw.LanguageModel(folder)
    texts = []
    for options in {}, {"temperature": 3.0, "top_k": 40, "top_p": 0.9, "seed": 1}:
        wanted = finished(plain.generate(PROMPT, max_tokens=30, **options))
        guess_from(wanted.prompt_tokens + wanted.tokens)
        got = finished(guessing.generate(PROMPT, max_tokens=30, **options))
        assert (got.tokens, wanted.guessed) == (wanted.tokens, 0)
        assert got.guessed > 8
        texts.append(got.tokens)
    assert texts[0] == greedy_by_peer(decoder(), 30) != texts[1]


def with_hidden_last_row():
    model = decoder(last_only=True)
    model.graph.node[-1].input[0] = "bent_rows"
    model.graph.node.insert(len(model.graph.node) - 1, onnx.helper.make_node("Tanh", ["rows"], ["bent_rows"]))
    return model


def with_sight_of_the_future():
    model = decoder()
    mixing = [("ReduceMean", ["normed", "axes"], ["mean"]), ("Add", ["rows", "mean"], ["mixed_rows"])]
    model.graph.node[-1].input[0] = "mixed_rows"
    for node in mixing:
        model.graph.node.insert(len(model.graph.node) - 1, onnx.helper.make_node(*node))
    return model


@pytest.mark.parametrize(
    ("make", "options", "obstacle"),
    [
        (with_hidden_last_row, {}, "cannot verify a guess"),
        (with_sight_of_the_future, {}, "depend on how many tokens"),
        (lambda: as_proto(gw.quantize(decoder(), weight_bits=4)), {}, "rounds its activations"),
        (decoder, {"cache": "float16"}, "cache is rounded"),
    ],
)
def test_no_guess_where_it_might_change_the_text(tmp_path, guess_from, make, options, obstacle):
    guess_from([])
    model = gw.LanguageModel(write(tmp_path, make()), **options)
    assert len(finished(model.generate(PROMPT, max_tokens=4)).tokens) == 4
    assert obstacle in model._decoder.obstacle


def test_guesses_come_from_the_latest_repeat_and_pause_after_a_miss():
    guesser, tokens = Guesser(), [1, 2, 3, 9, 1, 2, 3, 4, 5, 6, 1, 2, 3]
    assert guesser.guess(tokens[:4]) == []
    assert guesser.guess(tokens) == [4, 5, 6]
    guesser.learn(0, len(tokens))
    assert guesser.guess(tokens) == []
    assert guesser.guess([*tokens, 7, 7, 7, 7]) == [7, 7, 7]


def test_it_stops_at_an_end_token(tmp_path):
    folder, tokens = write(tmp_path, decoder()), greedy_by_peer(decoder(), 30)
    end = list(dict.fromkeys(tokens))[1]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    generation = finished(gw.generate(folder, PROMPT, threads=1))
    assert (generation.tokens, generation.ended) == (tokens[: tokens.index(end)], True)
    assert generation.tokens_per_second > 0


def test_the_context_has_a_limit(tmp_path, guess_from):
    model = gw.LanguageModel(write(tmp_path, decoder()))
    with pytest.raises(gw.GraphweldError, match=f"has 301 tokens.*limit of {CONTEXT}"):
        model.generate("a" * 300)
    guess_from([])
    generation = model.generate("a" * (CONTEXT - 7))
    with pytest.raises(gw.GraphweldError, match=f"has {CONTEXT} tokens"):
        list(generation)
    assert len(generation.tokens) == 6


def test_a_model_without_a_cache_is_refused(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 20]>
        g (int64[1,n] input_ids) => (float[1,n] y) { y = Cast<to=1>(input_ids) }"""
    with pytest.raises(gw.GraphweldError, match="takes no cache"):
        gw.generate(write(tmp_path, onnx.parser.parse_model(text)), "a")


def test_the_command(tmp_path, capsys):
    folder = write(tmp_path, decoder(), chat_template=TEMPLATE)
    assert (
        main(["generate", str(folder), "--prompt", "hi", "--system", "x", "-n", "9", "--top-k", "5", "--seed", "2"])
        == 0
    )
    printed = capsys.readouterr()
    messages = [{"role": "system", "content": "x"}, {"role": "user", "content": "hi"}]
    assert printed.out == "".join(gw.generate(folder, messages, max_tokens=9, top_k=5, seed=2)) + "\n"
    assert printed.err.startswith("19 prompt tokens")
    assert "tokens/s" in printed.err
