"""The interfaces of other libraries, each translated to Tilewright's operations.

`armnn` is PyArmNN, `mkldnn` is MKL-DNN 0.x, `mps` is Metal Performance Shaders and `ndimage` has
SciPy's filters. Import the one that you need: none is loaded with this package.
"""

__all__: list[str] = []
