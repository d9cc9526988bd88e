"""The binding as PyTorch modules and custom ops. Importing this part defines the ops."""

from . import custom_ops, gradients, norm_ops

__all__ = ["custom_ops", "gradients", "norm_ops"]
