"""Layouts of a model over several chips, on torch.distributed."""
