"""Two operators of one's own: one that becomes native code, and one that runs in NumPy."""

import numpy as np

import graphweld as gw

gw.define(
    gw.Operator(
        "acme::Snake",
        compute=lambda x, rate=1.0: x + np.sin(rate * x) ** 2 / rate,
        elementwise=True,
        gradient=lambda grad, x, rate=1.0: [grad * (1 + (2 * rate * x).apply("Sin"))],
        formula=lambda x, rate=1.0: x + (rate * x).apply("Sin") ** 2 / rate,
    )
)
gw.define(
    gw.Operator(
        "acme::Median",
        compute=lambda x: np.median(x, axis=-1),
        infer=lambda x: [(x.dtype, x.shape[:-1])],
    )
)

MODEL = """
<ir_version: 10, opset_import: ["" : 21, "acme" : 1]>
net (float[n, 3] x) => (float[n] y) {
    wave = acme.Snake<rate = 2.0>(x)
    y = acme.Median(wave)
}"""

if __name__ == "__main__":
    import onnx

    session = gw.compile(onnx.parser.parse_model(MODEL))
    print(session.run({"x": [[0, 1, 2]]})["y"])  # [1.4134109]
