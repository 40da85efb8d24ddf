"""Networks. Load one with `tw.load_model`, or build a `Graph` of `layers` and make a `Model`."""

from tilewright.graph import layers
from tilewright.graph.model import Model
from tilewright.graph.report import Profile
from tilewright.graph.structure import Graph

__all__ = ["Graph", "Model", "Profile", "layers"]
