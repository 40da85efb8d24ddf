"""Runs a kernel that a test wrote, with no operation behind it."""

from types import SimpleNamespace

from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Grid
from tilewright.operations.specs import spec_of


def program_for(engine, *arrays):
    """An empty program on these arrays, and their addresses in it."""
    specs = {str(i): spec_of("array", array) for i, array in enumerate(arrays)}
    program = Program(SimpleNamespace(_specs=specs, _nbytes=0, rounding="half_even"), engine.target)
    return program, [program.array(name) for name in specs]


def run_kernel(engine, emit, arrays, *arguments, tasks=1):
    """Run `emit(k, task, *pointers, *arguments)`."""
    program, addresses = program_for(engine, *arrays)
    # Code is cached by the function's name, so the closure itself must be part of the key.
    program.step(_call, Grid.each(tasks), emit, *addresses, *arguments)
    program.load()
    program.run(*arrays)


def _call(k, box, emit, *arguments):
    emit(k, box.start[0], *arguments)
