import json
import pickle
from pathlib import Path

import pytest

import tilewright as tw
from tests.support.mps_kernels import digest, every_kernel
from tests.support.processes import run_script
from tilewright.compat import mps

# Written by the first release. It must load for ever, so never write it anew.
VERSION_1 = Path(__file__).with_name("archives_version_1.jsonl").read_text().splitlines()


def test_kernels_give_the_same_bits_in_another_process(tmp_path):
    kernels = every_kernel()
    (tmp_path / "kernels").write_text("\n".join(map(tw.dumps, kernels)))

    process = run_script(
        """
        import tilewright as tw

        kernels = [tw.loads(line) for line in open("kernels")]  # before anything imports mps

        from tests.support.mps_kernels import digest

        print(*map(digest, kernels))
        """,
        cwd=tmp_path,
    )

    assert len(kernels) > len(VERSION_1)
    assert process.stdout.split() == list(map(digest, kernels))


def test_archives_of_the_first_version_load():
    kernels = {type(kernel): kernel for kernel in every_kernel()}

    assert len(VERSION_1) == 34
    for restored in map(mps.MPSKernel.unarchive, VERSION_1):
        assert restored.archive() == kernels[type(restored)].archive()


def test_kernels_pickle_and_are_restored_on_another_device(cpu):
    other = mps.MTLDevice(cpu)
    for kernel in every_kernel():
        assert pickle.loads(pickle.dumps(kernel)).archive() == kernel.archive()
        assert type(kernel).unarchive(kernel.archive(), other).device == other


WITH_WEIGHTS = [kernel.archive() for kernel in every_kernel() if hasattr(kernel, "data_source")]


@pytest.mark.parametrize(
    "line", VERSION_1[::6] + WITH_WEIGHTS[:2], ids=lambda line: json.loads(line)["value"]["type"]
)
def test_damage_raises_format_error(line):
    document = json.loads(line)
    value = document["value"]
    damaged = [line[:length] for length in range(0, len(line), 37)]
    changes = [value | {"colour": 1}, value | {"type": "mps.MPSNNReduceUnary"}]
    for name in value:
        changes.append({key: field for key, field in value.items() if key != name})
        changes += [value | {name: wrong} for wrong in ([[]], {}, -(10**400))]
        if name in ("kernel_weights", "bias_terms", "neuron_slopes", "mean"):
            changes += [value | {name: wrong} for wrong in ("AAAAAA==", "AA==", "?")]
    damaged += [json.dumps(document | {"value": change}) for change in changes]

    for text in damaged:
        with pytest.raises(tw.FormatError):
            mps.MPSKernel.unarchive(text)
    with pytest.raises(tw.FormatError, match="later version"):
        mps.MPSKernel.unarchive(json.dumps(document | {"version": 1000}))


def test_an_archive_of_another_class_is_refused(device):
    with pytest.raises(tw.FormatError, match="holds MPSNNReduceRowMax, not MPSCNNPooling"):
        mps.MPSCNNPooling.unarchive(mps.MPSNNReduceRowMax(device).archive())
