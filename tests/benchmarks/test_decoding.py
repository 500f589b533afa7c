import json

from tests.small_decoder import decoder, write_decoder


def test_no_length_comes_twice_and_the_middle_round_is_at_the_context():
    from decoding import prompt_lengths

    assert prompt_lengths(128, 3, 16) == [96, 112, 128, 144]
    assert prompt_lengths(8, 2, 16) == [2, 18, 34]


def test_the_plain_loops_race_and_agree(tmp_path):
    import decoding

    write_decoder(tmp_path / "smollm-fp32", decoder(last_only=True))
    options = ["--models", tmp_path, "--contexts", 20, "--rounds", 1, "--tokens", 2, "--json", tmp_path / "out.json"]
    decoding.main(["fp32-loop", *map(str, options)])
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["logit_difference"] < 1e-4
    assert result["bytes_per_token"] == 4 * (64 * (260 + 128 + 2 * 96) + 2 * 2 * 16 * 20)
