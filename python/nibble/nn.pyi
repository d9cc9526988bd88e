# For type checkers, which cannot follow _modules.py.
from ._pytorch.nn import Linear as Linear
from ._pytorch.nn import MoE as MoE
