"""What the system tells of the machine."""

import sys

import pytest

import tilewright as tw
from tilewright.cpu.machine import processor
from tilewright.cpu.machine.memory import installed_bytes
from tilewright.graph.limits import require_memory


def test_the_memory_is_known_and_what_exceeds_it_is_refused():
    assert 1 << 28 < installed_bytes() < 1 << 44
    with pytest.raises(tw.ShapeError, match="but this machine has"):
        require_memory("a model", installed_bytes() + 1)


@pytest.mark.skipif(sys.platform != "win32", reason="asks Windows")
def test_windows_lists_its_caches():
    sizes = processor._windows_caches()
    assert 16 << 10 <= sizes[1] <= 256 << 10 and sizes[1] < sizes[2]
