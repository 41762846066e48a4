"""Networks, losses and agents: tensors in, tensors out."""
