"""The ways in: exported programs, `torch.compile`, and tracing a model to explain it."""
