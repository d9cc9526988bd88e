"""The binding as PyTorch modules and custom ops. Importing this part defines the ops."""

from . import custom_ops, norm_ops

__all__ = ["custom_ops", "norm_ops"]
