"""Models of the transformers library, made of the PyTorch part's modules."""
