"""Reads, infers and simplifies ONNX graphs, for any backend. It knows operators by their records, and no kernel."""
