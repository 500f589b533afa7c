"""What skl2onnx and onnxmltools write by default, against the estimators themselves and ONNX Runtime."""

import lightgbm
import numpy as np
import onnxmltools
import pytest
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn import decomposition, ensemble, impute, linear_model, preprocessing, svm, tree
from sklearn.feature_extraction import text
from sklearn.pipeline import make_pipeline

import graphweld as gw
from tests.operators.compiled import assert_same, run, strings
from tests.operators.oracle import normal
from tests.peer import run_peer

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning", "ignore::DeprecationWarning")

X = 3 * normal(200, 4)
HOLED = np.where(normal(200, 4, seed=1) > 1.2, np.nan, X)
SIGNAL = X[:, 0] + X[:, 1] + normal(200)
LABELS = {"two": np.where(SIGNAL > 0, 7, 3), "three": strings("low", "middle", "high")[np.digitize(SIGNAL, [-2, 2])]}
CLASSIFIERS = {
    "logistic": lambda: make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
    "svc": lambda: svm.SVC(probability=True, random_state=0),
    "tree": lambda: tree.DecisionTreeClassifier(random_state=0),
    "forest": lambda: ensemble.RandomForestClassifier(10, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0),
}


def check_classifier(model, estimator, x):
    session = gw.compile(model)
    labels, rows = session.run({"X": x}).values()
    np.testing.assert_array_equal(labels, estimator.predict(x))
    probabilities = [[row[label] for label in estimator.classes_] for row in rows]
    np.testing.assert_allclose(probabilities, estimator.predict_proba(x), atol=1e-4)
    none, no_rows = session.run({"X": x[:0]}).values()
    assert (none.shape, none.dtype, no_rows) == ((0,), labels.dtype, [])


@pytest.mark.parametrize("dtype", ["f4", "i8"])
@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers(name, labels, dtype):
    x = X.astype(dtype)
    estimator = CLASSIFIERS[name]().fit(x[:120], LABELS[labels][:120])
    check_classifier(to_onnx(estimator, x[:1]), estimator, x)


@pytest.mark.parametrize("name", ["logistic", "forest", "boosting"])
def test_a_classifier_is_native_up_to_its_dicts(name):
    model = to_onnx(CLASSIFIERS[name]().fit(X, LABELS["two"]), X[:1])
    assert [step.kernel for step in gw.compile(model).placement() if step.tier != "generated"] == ["ZipMap"]


@pytest.mark.parametrize(
    ("estimator", "x"),
    [
        (make_pipeline(impute.SimpleImputer(), preprocessing.Normalizer(), linear_model.Ridge()), HOLED),
        (svm.SVR(), X + 1000),
        (ensemble.RandomForestRegressor(5, random_state=0), X),
        (ensemble.GradientBoostingRegressor(n_estimators=5), X),
    ],
    ids=lambda value: type(value).__name__,
)
def test_regressors(estimator, x):
    model = to_onnx(estimator.fit(x, SIGNAL), x[:1])
    np.testing.assert_allclose(run(model, {"X": x})[0][:, 0], estimator.predict(x), atol=1e-3)
    assert run(model, {"X": x[:0]})[0].shape == (0, 1)


@pytest.mark.parametrize("labels", LABELS)
def test_lightgbm_with_missing_values_and_categories(labels):
    x = np.column_stack([HOLED, np.digitize(SIGNAL, [-3, -1, 0, 1, 3]) * 5 % 7]).astype("f4")
    estimator = lightgbm.LGBMClassifier(n_estimators=8, min_data_per_group=5, min_child_samples=5, verbose=-1, n_jobs=1)
    estimator.fit(x, LABELS[labels], categorical_feature=[4])
    model = onnxmltools.convert_lightgbm(estimator, initial_types=[("X", FloatTensorType([None, 5]))])
    check_classifier(model, estimator, x)


@pytest.mark.parametrize("options", [{}, {"ngram_range": (1, 3)}, {"stop_words": ["the"]}, {"binary": True}], ids=str)
def test_text(options):
    texts = strings("The red fox, the red hen", "blue FOX runs", "hen and fox runs far", "unseen words", "")
    vectorizer = text.TfidfVectorizer(**options).fit(texts[:3])
    model = to_onnx(vectorizer, texts)
    np.testing.assert_allclose(run(model, {"X": texts})[0], vectorizer.transform(texts).toarray(), atol=1e-6)
    assert run(model, {"X": texts[:0]})[0].shape == (0, len(vectorizer.vocabulary_))


def test_categories():
    x = strings(["a", "x"], ["b", "y"], ["c", "x"])
    for encoder in preprocessing.OneHotEncoder(handle_unknown="ignore"), preprocessing.OrdinalEncoder():
        model = to_onnx(encoder.fit(x), x[:1])
        assert_same(run(model, {"X": x}), run_peer(model, {"X": x}))


def test_readers_stay_native_also_in_a_compiled_file(tmp_path):
    estimator = make_pipeline(preprocessing.StandardScaler(), decomposition.PCA(2), linear_model.LogisticRegression())
    gw.compile(to_onnx(estimator.fit(X, LABELS["two"]), X[:1])).save(tmp_path / "m.gweld")
    session = gw.compile(tmp_path / "m.gweld")
    assert [step.tier for step in session.placement() if "MatMul" in step.nodes] == ["generated"]
    np.testing.assert_array_equal(session.run({"X": X})["output_label"], estimator.predict(X))
