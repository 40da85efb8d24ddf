import gc

import numpy as np
import pytest

import tilewright as tw
from tests.support.kernels import program_for
from tests.support.processes import run_script
from tilewright.kernels.grids import Grid
from tilewright.language import compiler


@pytest.mark.parametrize(
    "obstacle",
    [
        "sys.modules['llvmlite'] = None",
        "import llvmlite.binding as llvm; llvm.get_process_triple = lambda: 'riscv64-linux'",
    ],
    ids=["no llvmlite", "unknown processor"],
)
def test_without_a_compiler_numpy_serves_with_one_warning(obstacle):
    process = run_script(
        f"""
        import sys
        {obstacle}
        import tilewright as tw
        for algorithm in ("auto", "direct"):
            print(tw.conv([[[1, 2, 3]]], [[[1, 3]]], algorithm=algorithm))
        print(tw.conv_backward_data([[[1]]], [[[1, 3]]], (1, 1, 2)))
        """,
        PYTHONWARNINGS="always",
    )
    assert process.stdout == "[[[ 7. 11.]]]\n[[[ 7. 11.]]]\n[[[1. 3.]]]\n"
    assert process.stderr.count("RuntimeWarning: Tilewright cannot generate code here") == 1


def test_importing_loads_nothing_heavy():
    process = run_script("import sys, tilewright; print(*sys.modules)")
    packages = {name.partition(".")[0] for name in process.stdout.split()}

    assert not packages & {"llvmlite", "torch", "onnx", "scipy", "dask"}
    families = {f"tilewright.cpu.ops.{name}" for name in ("convolution", "pooling", "reduction")}
    assert not families & {*process.stdout.split()}


def test_verbose_mode_reports_each_plan_once():
    source = """
        import tilewright as tw
        for _ in range(3):
            tw.conv([[[1, 2, 3]]], [[[1, 3]]])
    """
    assert run_script(source, TILEWRIGHT_VERBOSE=1).stderr.count("tilewright: conv on cpu") == 1
    assert run_script(source, TILEWRIGHT_VERBOSE=None).stderr == ""


def increment(k, box, array):
    array[0] += 1


def test_a_program_keeps_its_code_when_the_cache_forgets_it():
    array = np.zeros(1)
    program, [address] = program_for(tw.planning.lookup.CPU, array)
    program.step(increment, Grid.each(1), address)
    for _ in range(3):
        program.load()
        compiler._loaded.clear()
        gc.collect()
        program.run(array)

    assert array[0] == 3
