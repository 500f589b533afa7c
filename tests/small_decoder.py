"""A seeded decoder in the form that ONNX Runtime GenAI's builder writes."""

import json

import numpy as np
import onnx.parser

WIDTH, HEAD, WORDS, CONTEXT = 64, 16, 260, 200
CONFIG = {"head_size": HEAD, "num_key_value_heads": 2, "num_hidden_layers": 1, "filename": "model.onnx"}


def decoder(last_only=False, seed=0):
    """Its embedding is tied to its output head."""
    cache = f"float[batch,2,past_sequence_length,{HEAD}]"
    rows = "row = Gather<axis=1>(normed, last)  rows = Unsqueeze(row, axes)" if last_only else "rows = Identity(normed)"
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        decoder (int64[batch,new] input_ids, int64[batch,total] attention_mask,
                 {cache} "past_key_values.0.key", {cache} "past_key_values.0.value")
        => (float[batch,{1 if last_only else "new"},{WORDS}] logits,
            float[batch,2,total,{HEAD}] "present.0.key", float[batch,2,total,{HEAD}] "present.0.value") {{
        counts = ReduceSum<keepdims=0>(attention_mask, axes)  ends = Sub(counts, axes)  lengths = Cast<to=6>(ends)
        shape = Shape(attention_mask)  size = Gather(shape, last)  total = Cast<to=6>(size)
        words = Transpose<perm=[1,0]>(head)  x = Gather(words, input_ids)  packed = MatMul(x, qkv)
        mixed, "present.0.key", "present.0.value" =
            com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>
            (packed, "", "", "past_key_values.0.key", "past_key_values.0.value", lengths, total, cosines, sines)
        wide = MatMul(mixed, up)  bent = Tanh(wide)  back = MatMul(bent, down)  h = Add(x, back)
        normed = LayerNormalization(h, gain)  {rows}  logits = MatMul(rows, head) }}""")
    generator = np.random.default_rng(seed)
    shapes = {"head": (WIDTH, WORDS), "qkv": (WIDTH, 8 * HEAD), "up": (WIDTH, 96), "down": (96, WIDTH)}
    constants = {name: generator.standard_normal(shape, np.float32) * 0.3 for name, shape in shapes.items()}
    angles = (np.arange(CONTEXT)[:, None] * 0.4 ** np.arange(HEAD // 2)).astype(np.float32)
    constants |= {"cosines": np.cos(angles), "sines": np.sin(angles), "gain": np.ones(WIDTH, np.float32)}
    constants |= {"axes": np.array([1]), "last": np.array(-1)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    return model


def write_decoder(folder, model):
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    (folder / "genai_config.json").write_text(json.dumps({"model": {"context_length": CONTEXT, "decoder": CONFIG}}))
    return folder


def first_feeds(tokens):
    ids, empty = np.array([tokens]), np.zeros((1, 2, 0, HEAD), np.float32)
    cache = {"past_key_values.0.key": empty, "past_key_values.0.value": empty}
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)} | cache
