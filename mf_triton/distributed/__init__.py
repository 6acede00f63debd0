"""Training across processes, around the same epoch loop, on torch.distributed."""
