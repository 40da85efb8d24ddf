import numpy as np
import pytest

import tilewright as tw
from tilewright.graph import Graph, Model, layers


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads = tw.get_threads()
    yield
    if tw.get_threads() != threads:
        tw.set_threads(threads)


@pytest.fixture
def network(rng):
    """A small classifier, saved as "net.twm"."""
    graph = Graph()
    x = graph.input("image", ("batch", 3, 8, 8))
    x = graph.add(layers.Conv(), x, rng.standard_normal((4, 3, 3, 3), np.float32), name="stem")
    graph.output(graph.add(layers.Reduce("mean", (2, 3)), x, name="head"), "logits")
    model = Model(graph)
    model.save("net.twm")
    return model
