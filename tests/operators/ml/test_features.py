import numpy as np
import pytest

import graphweld as gw
from tests.operators.compiled import answer, check, strings

TABLE = np.array([[0, 1.5, -3], [2, 0, 0.25], [0, 0, 0], [-4, -1, -2]])
TYPES = pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8"])


@TYPES
@pytest.mark.parametrize("count", [1, 3])
def test_scaler(dtype, count):
    check("Scaler", [TABLE.astype(dtype)], offset=[0.5, 1.5, -1.0][:count], scale=[0.3, 2.0, 7.0][:count])


@TYPES
@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
@pytest.mark.parametrize("x", [TABLE, TABLE[0]], ids=["table", "vector"])
def test_normalizer(dtype, norm, x):
    check("Normalizer", [x.astype(dtype)], norm=norm)


@pytest.mark.parametrize("replaced", [0.0, np.nan])
@pytest.mark.parametrize("fills", [[9.0], [7.0, 8.0, 9.0]])
def test_imputer(replaced, fills):
    x = np.where(TABLE < -2, np.nan, TABLE).astype("f4")
    check("Imputer", [x], imputed_value_floats=fills, replaced_value_float=replaced)
    check("Imputer", [TABLE.astype("i8")], imputed_value_int64s=list(map(int, fills)), replaced_value_int64=-4)


@TYPES
def test_binarizer(dtype):
    x = TABLE.astype(dtype)
    np.testing.assert_array_equal(answer("Binarizer", [x], threshold=0.25)[0], (x > 0.25).astype(dtype), strict=True)


@pytest.mark.parametrize("x", [TABLE, TABLE[0].astype("i4"), TABLE.reshape(2, 2, 3), strings("a", "b", "c")])
@pytest.mark.parametrize("indices", [1, [2, 0], [[2], [2]]])
def test_array_feature_extractor(x, indices):
    check("ArrayFeatureExtractor", [x, np.array(indices)])


@TYPES
def test_feature_vectorizer_cuts_and_pads(dtype):
    x = TABLE.astype(dtype)
    check("FeatureVectorizer", [x, x, x.reshape(4, 1, 3)], inputdimensions=[2, 4, 3])
    check("FeatureVectorizer", [x[0], x[1]], inputdimensions=[3, 3])


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(metric):
    check("CDist", [TABLE, TABLE[:2] + 1], domain="com.microsoft", metric=metric)


@pytest.mark.parametrize("x", [strings("b", "?", "a"), np.array([[1, 7], [0, -1]])])
def test_mappings_that_go_either_way(x):
    check("CategoryMapper", [x], cats_strings=["a", "b"], cats_int64s=[7, 1])
    check("LabelEncoder", [x], version=1, classes_strings=["a", "b"], default_string="other", default_int64=5)


COLUMNS = {"strings": strings("b", "a", "é"), "int64s": np.array([5, -1, 2]), "floats": np.float32([0.5, 3, 0])}


@pytest.mark.parametrize("version", [2, 4])
@pytest.mark.parametrize("values", COLUMNS)
@pytest.mark.parametrize("keys", COLUMNS)
def test_label_encoder(keys, values, version):
    lists = {f"keys_{keys}": COLUMNS[keys][:2].tolist(), f"values_{values}": COLUMNS[values][1:].tolist()}
    check("LabelEncoder", [COLUMNS[keys]], version=version, **lists)


@pytest.mark.parametrize("version", [2, 4])
def test_a_nan_key_matches(version):
    lists = {"keys_floats": [1.0, np.nan], "values_int64s": [3, 4]}
    assert answer("LabelEncoder", [np.float32([1, np.nan, 2])], version=version, **lists)[0].tolist() == [3, 4, -1]


def test_label_encoder_with_tensors_and_a_repeated_key():
    tensors = {"keys_tensor": np.array([0.1, 2, 0.1]), "values_tensor": np.int16([1, 2, 3])}
    (y,) = answer("LabelEncoder", [np.array([0.1, 2, 5])], version=4, default_tensor=np.int16([9]), **tensors)
    np.testing.assert_array_equal(y, np.int16([3, 2, 9]), strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
def test_one_hot_encoder(dtype):
    check("OneHotEncoder", [TABLE.astype(dtype)], cats_int64s=[1, -3, 0])
    check("OneHotEncoder", [strings("b", "c")], cats_strings=["a", "b"])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("OneHotEncoder", [strings("c")], {"cats_strings": ["a"], "zeros": 0}, "'c' is not one of its categories"),
        ("ArrayFeatureExtractor", [TABLE, np.array([3])], {}, r"3, which is outside \[0, 3\)"),
        ("Scaler", [TABLE], {"offset": [1.0, 2.0], "scale": [1.0, 2.0]}, "offset has 2 entries"),
        ("Normalizer", [strings("1")], {}, "takes numbers, not strings"),
        ("LabelEncoder", [TABLE], {"keys_strings": ["a"], "values_int64s": [1]}, "its keys are strings"),
        ("LabelEncoder", [strings("a")], {"keys_strings": ["a"], "values_int64s": [1, 2]}, "equal lengths"),
    ],
)
def test_bad_input_is_named(op_type, inputs, attributes, message):
    with pytest.raises(gw.GraphweldError, match=f"node 'it'.*{message}"):
        answer(op_type, inputs, **attributes)
