import numpy as np
import pytest

import graphweld as gw
from tests.operators.compiled import answer, check, strings

TEXTS = strings("Café au lait", "", " two  gaps ", "a,b;;cd,", "über12 x", "a\n")
TOKENIZER = {"domain": "com.microsoft", "pad_value": "#", "mark": 0, "mincharnum": 1}


def test_concatenation_broadcasts():
    check("StringConcat", [TEXTS[:, None], TEXTS[None]], domain="")
    assert answer("StringConcat", [np.array("a", object)] * 2, domain="")[0].tolist() == "aa"


@pytest.mark.parametrize(
    "options",
    [{}, {"delimiter": ","}, {"delimiter": ";;"}, {"delimiter": " ", "maxsplit": 1}, {"maxsplit": 1}],
    ids=str,
)
def test_split(options):
    check("StringSplit", [TEXTS[:4].reshape(2, 2)], 2, domain="", **options)


@pytest.mark.parametrize(
    ("options", "right"),
    [
        ({"case_change_action": "LOWER"}, ["café", "straße", "über i"]),
        ({"case_change_action": "UPPER", "stopwords": ["CAFÉ"]}, ["STRAßE", "ÜBER I"]),
        ({"stopwords": ["CAFÉ", "Straße"], "is_case_sensitive": 1}, ["Café", "Über I"]),
        ({"stopwords": ["café", "straße", "über i"]}, [""]),
        ({"case_change_action": "LOWER", "locale": "tr_TR"}, ["café", "straße", "über \u0131"]),
    ],
)
def test_normalizer(options, right):
    x = strings("Café", "Straße", "Über I")
    assert answer("StringNormalizer", [x], domain="", **options)[0].tolist() == right
    assert answer("StringNormalizer", [x[None]], domain="", **options)[0].tolist() == [right]


@pytest.mark.parametrize("pattern", [r"[\w ]+", r"[\pL\d ]*", "[[:alpha:]]$", r"(?i)CAF.*", r"\Qa,b\E.*"])
def test_full_match_has_the_syntax_of_re2(pattern):
    check("RegexFullMatch", [TEXTS], domain="", pattern=pattern)


def test_a_pattern_that_re2_refuses():
    with pytest.raises(gw.GraphweldError, match="not a regular expression that RE2 takes"):
        answer("RegexFullMatch", [TEXTS], domain="", pattern=r"(a)\1")


@pytest.mark.parametrize(
    "options",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": r"\pL+", "mincharnum": 3, "mark": 1},
        {"tokenexp": r"a|au|(\d)+"},
        {"tokenexp": "."},
        {"tokenexp": "none", "mark": 1},
        {"separators": [""], "mark": 1},
        {"separators": [" ", "[,;]"], "mincharnum": 2},
    ],
    ids=str,
)
def test_tokenizer(options):
    check("Tokenizer", [TEXTS.reshape(2, 3)], **TOKENIZER | options)


def test_tokenizer_refuses_an_unknown_attribute():
    with pytest.raises(gw.GraphweldError, match="the attribute 'novel' is not supported"):
        answer("Tokenizer", [TEXTS], tokenexp=".", novel=1, **TOKENIZER)


POOL = [0, 1, 2, *(0, 1, 1, 1, 2, 0), *(0, 1, 2, 1, 1, 0)]


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("shortest", "longest", "skips"), [(1, 3, 0), (1, 3, 2), (2, 2, 50), (1, 1, 1)])
@pytest.mark.parametrize("shape", [(30,), (4, 12), (3, 2)], ids=str)
def test_ngrams(mode, shortest, longest, skips, shape):
    x = np.random.default_rng(0).integers(0, 4, shape)
    options = {"domain": "", "mode": mode, "ngram_counts": [0, 3, 9], "max_skip_count": skips}
    options |= {"min_gram_length": shortest, "max_gram_length": longest}
    check("TfIdfVectorizer", [x], pool_int64s=POOL, ngram_indexes=[9, 1, 0, 3, 2, 5, 7, 6], **options)
    options |= {"pool_strings": list(map(str, POOL)), "ngram_indexes": range(8), "weights": np.arange(0.5, 8).tolist()}
    check("TfIdfVectorizer", [x.astype(str).astype(object)], **options)


def test_weights_follow_the_pool():
    options = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "ngram_counts": [0], "mode": "TFIDF"}
    options |= {"ngram_indexes": [1, 0], "pool_int64s": [5, 6], "weights": [2.0, 3.0]}
    assert answer("TfIdfVectorizer", [np.array([[5, 6, 6]])], domain="", **options)[0].tolist() == [[6, 2]]


@pytest.mark.parametrize("x", [TEXTS, np.int32([[0, -7]]), np.array([2**40]), np.float32([1.5])])
@pytest.mark.parametrize("positive", [0, 1])
def test_murmur_hash(x, positive):
    check("MurmurHash3", [x], domain="com.microsoft", seed=42, positive=positive)
