import numpy as np
import pytest

import graphweld as gw
from graphweld.backends.static_shape import StaticShape
from graphweld.graph.groups import find_group
from tests.partitioner.support import assert_same, checked, groups_of, parse, reasons, vectors
from tests.peer import run_peer

MASKED = """g (float[N] x) => (float[1,M] y) <float zero = {0}, int64[2] row = {1, -1}> {
    a = Sin(x) mask = Greater(a, zero) kept = Compress(a, mask) b = Reshape(kept, row) y = Neg(b) }"""


def regions(model):
    return [group for node in model.graph if (group := find_group(model, node))]


@pytest.mark.parametrize(
    ("middle", "kind"),
    [
        ("m = NonZero(b)", "float[1,M]"),
        ("m = Unique(b)", "float[M]"),
        ("m = Compress(x, flags)", "float[M]"),
        ("m = Tile(b, count)", "float[M]"),
        ("m, where = TopK(b, count)", "float[M]"),
        ("list = SequenceConstruct(b, b) m = ConcatFromSequence<axis = 0>(list)", "float[M]"),
    ],
)
def test_regions_form_around_what_cannot_be_planned(middle, kind):
    model = parse(f"""g (float[4] x, int64[1] count) => ({kind} y) {{
        a = Sin(x) b = Abs(a) flags = Cast<to = 9>(b) {middle} c = Cast<to = 1>(m) y = Neg(c) }}""")
    feeds = {"x": np.array([0, 1, 2, 1], np.float32), "count": np.array([2])}
    assert groups_of(checked(model, "static_shape", feeds)) == ["a b flags", "c y"]


SHAPE_ARITHMETIC = """g (float[N,2] x) => (float[M] y) <float[2] factor = {2, 0.5}, int64[1] axis = {1}> {
    s = Shape(x) f = Cast<to = 1>(s) g = Mul(f, factor) t = Cast<to = 7>(g)
    r = Reshape(x, t) y = ReduceSum<keepdims = 0>(r, axis) }"""


def test_shape_arithmetic_is_inside_even_through_an_earlier_group():
    model = parse(SHAPE_ARITHMETIC)
    assert groups_of(checked(model, "static_shape")) == ["f g r s t y"]
    parted = checked(model, [gw.ByOpName(["Mul", "Reshape"]), "static_shape"])
    assert groups_of(parted) == ["f g r s t y"]
    assert len(parted.functions) == 3


def test_a_shape_that_is_computed_from_data_stays_outside_even_in_a_group():
    model = parse("""g (float[4] x, int64[2] size) => (float[A,B] y) {
        a = Sin(x) b = Neg(a) t = Abs(size) r = Reshape(b, t) c = Cos(r) y = Neg(c) }""")
    feeds = {"x": np.ones(4, np.float32), "size": np.array([2, -2])}
    assert groups_of(checked(model, "static_shape", feeds)) == ["a b", "c y"]
    assert groups_of(checked(model, [gw.ByOpName(["Reshape"]), "static_shape"], feeds)) == ["a b", "c y", "r"]


def test_a_single_node_is_no_region():
    model = vectors("y = Sin(x)")
    assert groups_of(checked(model, "static_shape")) == []
    assert reasons(model, "static_shape") == ["a region of one node gains nothing"]


def test_control_flow_stays_outside_and_its_bodies_are_entered():
    model = vectors("""a = Sin(x) b = Cos(a) flag = Constant<value = bool {1}>() y = If(flag) <
        then_branch = t () => (float[4] v) { u = Neg(b) v = Abs(u) },
        else_branch = e () => (float[4] w) { w = Neg(a) }>""")
    parted = checked(model, "static_shape")
    assert groups_of(parted) == ["a b", "u v"]
    assert parted.graph[-1].op_type == "If"


def test_a_region_can_be_fed_only_by_constants():
    model = parse("""g (bool[4] mask) => (float[M] y) <float[4] w = {1, 2, 3, 4}> {
        a = Sin(w) b = Neg(a) y = Compress(b, mask) }""")
    feeds = {"mask": np.array([True, False, True, False])}
    parted = checked(model, "static_shape", feeds)
    (region,) = regions(parted)
    assert (region.attributes["param_indices"], region.attributes["data_indices"]) == ((0,), ())
    assert_same(gw.compile(parted, backend=[]).run(feeds).values(), run_peer(model, feeds))


def test_parameters_are_told_from_data():
    model = parse("""g (float[2] x, float[2] default = {1, 2}) => (float[2] y) <float[2] w = {3, 4}> {
        a = Mul(w, x) y = Add(a, default) }""")
    (region,) = regions(checked(model, "static_shape"))
    assert (region.attributes["param_indices"], region.attributes["data_indices"]) == ((0,), (1, 2))


def test_options_reach_the_regions_and_do_not_outlast_the_call():
    model, shared = parse(MASKED), StaticShape()
    for options, expected in [
        ({"static_alloc": False}, (0, 1)),
        ({}, (1, 1)),
        ({"static_alloc": "False", "static_shape": "0"}, (0, 0)),
    ]:
        found = regions(checked(model, shared, **options))
        assert [(each.attributes["static_alloc"], each.attributes["static_shape"]) for each in found] == [expected] * 2
        assert vars(shared) == vars(StaticShape())
        session = gw.compile(model, backend=[shared], options=options, threads=1)
        for size in (5, 9, 5):
            feeds = {"x": np.arange(size, dtype=np.float32)}
            assert_same(session.run(feeds).values(), run_peer(model, feeds))


def test_a_bad_option_is_named():
    with pytest.raises(gw.GraphweldError, match="'static_alloc' must be true or false"):
        gw.partition(parse(MASKED), "static_shape", static_alloc="maybe")


def test_regions_do_not_nest():
    once = gw.partition(parse(MASKED), "static_shape")
    assert len(gw.partition(once, "static_shape").functions) == len(once.functions) == 2


def test_a_shape_made_in_one_region_can_steer_the_next():
    model = parse("""g (float[N] x, float[M] z) => (float[N] y) {
        size = Shape(x) length = Cast<to = 1>(size) b = Mul(z, length) where = NonZero(b) count = Cast<to = 1>(where)
        total = ReduceSum<keepdims = 0>(count) wide = Expand(total, size) y = Neg(wide) }""")
    assert groups_of(gw.partition(model, "static_shape")) == ["b length size", "count total wide y"]
    session = gw.compile(model, threads=1)
    for length in (3, 7, 3):
        feeds = {"x": np.ones(length, np.float32), "z": np.array([0, 1, 2], np.float32)}
        assert_same(session.run(feeds).values(), run_peer(model, feeds))
