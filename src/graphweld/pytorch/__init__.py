"""The backend of `torch.compile(model, backend="graphweld")`, which PyTorch finds by its entry point."""
