# For type checkers, which cannot follow _modules.py.
from ._binding.checkpoint import Experts as Experts
from ._binding.checkpoint import Layer as Layer
from ._binding.checkpoint import LayerInfo as LayerInfo
from ._binding.checkpoint import Model as Model
from ._binding.checkpoint import PackedLayer as PackedLayer
from ._binding.checkpoint import load_layer as load_layer
