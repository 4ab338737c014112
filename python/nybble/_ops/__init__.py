"""The library's operations on tensors, as PyTorch's dispatcher knows them."""
