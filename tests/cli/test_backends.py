import json

import graphweld as gw


def test_properties_are_listed_in_order(graphweld):
    gw.register("mine", gw.ByOpName(["Relu"], name="zebra"), gw.ByOpName(["Add"], name="aardvark"))
    assert [line.split()[:2] for line in graphweld("backends mine").splitlines()[:3]] == [
        ["mine"],
        ["1.", "zebra"],
        ["2.", "aardvark"],
    ]
    listed = {backend["name"]: backend for backend in json.loads(graphweld("backends --json"))["backends"]}
    assert listed["cpu"]["properties"][-1]["name"] == "static_shape"
    assert "cpu" in graphweld("backends nonsense", status=1)
