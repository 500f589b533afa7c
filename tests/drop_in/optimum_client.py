"""Exports tiny seeded models with optimum, and checks its answers against PyTorch's. Run it in an empty folder."""

import sys
import warnings

import onnxruntime

import graphweld as gw

if sys.argv[1] == "patch":
    gw.patch_onnxruntime()
else:
    onnxruntime.InferenceSession = gw.InferenceSession
warnings.simplefilter("error", gw.GraphweldWarning)  # which a fallback would give

import torch  # noqa: E402
import transformers  # noqa: E402
from optimum.onnx.graph_transformations import merge_decoders  # noqa: E402
from optimum.onnxruntime import ORTModelForFeatureExtraction, ORTModelForSeq2SeqLM  # noqa: E402

torch.manual_seed(0)
torch.set_grad_enabled(False)
ids = torch.randint(2, 50, (2, 7))
batch = {"input_ids": ids, "attention_mask": (torch.arange(7) < torch.tensor([[7], [4]])).long()}

sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
encoder = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
encoder.save_pretrained("bert")
client = ORTModelForFeatureExtraction.from_pretrained("bert", export=True)
assert isinstance(client.session, gw.InferenceSession)
for client.use_io_binding in False, True:
    actual = client(**batch, token_type_ids=torch.zeros_like(ids)).last_hidden_state
    torch.testing.assert_close(actual, encoder(**batch).last_hidden_state, atol=1e-4, rtol=1e-4)

if sys.argv[1] == "patch":
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    translator = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=50, **sizes)).eval()
    translator.save_pretrained("t5")
    ORTModelForSeq2SeqLM.from_pretrained("t5", export=True).save_pretrained("exported")
    parts = "exported/decoder_model.onnx", "exported/decoder_with_past_model.onnx"
    merge_decoders(*parts, save_path="exported/decoder_model_merged.onnx", strict=False)
    client = ORTModelForSeq2SeqLM.from_pretrained("exported", use_merged=True)
    assert client.decoder.path.name == "decoder_model_merged.onnx"
    asked = {"min_new_tokens": 5, "max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (model.generate(**batch, **asked).logits for model in (client, translator))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
