"""Post-training quantization to int8: fold, calibrate, and rewrite with QuantizeLinear and DequantizeLinear."""
