"""Problems that reach every path of the kernels of reductions and norms."""

from contextlib import contextmanager
from unittest import mock

from tilewright.cpu.ops.reduction import blocks, nest

# Shapes with the axes to reduce.
EDGES = [
    ((1, 1), (0,)),
    ((300, 3), (0,)),  # narrow rows read as one, with some left over
    ((333, 24), (0,)),
    ((17, 63), (0,)),  # around a vector and a block of rows
    ((8, 64), (0,)),
    ((9, 129), (0,)),
    ((3, 9, 70), (1,)),
    ((70, 3), (1,)),  # rows that are crossed with shuffles
    ((33, 2), (1,)),
    ((3, 50, 4), (0, 2)),
    ((17, 5), (1,)),
    ((33, 16), (1,)),
    ((5, 19, 49), (0, 2)),
    ((2, 3, 641), (0, 2)),
]

VIEWS = {
    "sub-rectangle": lambda x: x[1:, 2:-1, 3:-4],
    "every second": lambda x: x[:, :, ::2],
    "every seventh": lambda x: x[::2, :, ::7],
    "reversed": lambda x: x[::-1, ::-1, ::-1],
    "transposed": lambda x: x.transpose(2, 0, 1),
}


@contextmanager
def small_tasks():
    """While this holds, small arrays are cut into many tasks, as large ones are."""
    sizes = {"_TASK_BYTES": 512, "_RUN_BYTES": 256, "_LEAST_DEPTH": 4, "_ENOUGH_TASKS": 4}
    sizes |= {"_ROWS_BYTES": 1024, "_MOST_TILE_BYTES": 8192, "_LEAST_RUN_BYTES": 64}
    few = {"_BLOCK_BYTES": 2048, "_LEAST_RUN": 16, "_LEAST_DEPTH": 3, "_MOST_TASKS": 4}
    with mock.patch.multiple(nest, **sizes), mock.patch.multiple(blocks, **few):
        yield


def slope_along(direction, x, loss, step=1e-6):
    """The derivative of a function, from central differences."""
    return (loss(x + step * direction) - loss(x - step * direction)) / (2 * step)
