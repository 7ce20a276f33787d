"""Safe and fast `fit`, `evaluate` and `predict`."""
