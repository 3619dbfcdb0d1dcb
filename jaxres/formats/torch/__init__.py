"""PyTorch: what `torch.save` writes, and the state dicts of timm and torchvision."""
