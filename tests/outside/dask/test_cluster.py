"""A volume that two worker processes cannot hold, on a cluster that loses one of them."""

import os
from contextlib import suppress
from functools import cache, partial

import numpy as np
import pytest

import tilewright as tw
from tests.support.outside import require_module

dask, da, distributed, psutil = map(require_module, ("dask", "dask.array", "distributed", "psutil"))

WORKER_BYTES = 384 << 20
SIDE, PERIOD = 256, 7
DEPTH = 4 * 2 * WORKER_BYTES // (4 * SIDE * SIDE)  # four times the memory of both together
CHUNKS = ((37, 59) * (DEPTH // 96), (SIDE,), (SIDE,))
W = np.arange(27, dtype=np.float32).reshape(3, 3, 3) % 5 - 2


@cache
def pattern():
    """The volume repeats these slices, so that a short one in memory tells every result."""
    return np.random.default_rng(0).integers(-3, 4, (PERIOD, SIDE, SIDE)).astype(np.float32)


def slices(start, stop):
    return pattern()[np.arange(start, stop) % PERIOD]


def read_block(folder, block_info):
    """Once a quarter of the blocks have been read, the next process to read one is killed."""
    start, stop = block_info[None]["array-location"][0]
    (folder / f"{os.getpid()}.worker").touch()
    (folder / f"{start}.block").touch()
    if len(list(folder.glob("*.block"))) > len(CHUNKS[0]) // 4:
        with suppress(FileExistsError):
            (folder / "killed").touch(exist_ok=False)
            psutil.Process().kill()
    return slices(start, stop)


def network(volume):
    filtered = tw.conv(volume, W, padding=1, layout="spatial", post_ops="relu", algorithm="direct")
    return tw.pool(filtered, "max", 3, stride=2, padding=1, layout="spatial")


@cache
def short_result():
    """It starts and ends as the long one does, and repeats every `PERIOD` slices in between."""
    return network(slices(0, DEPTH % (2 * PERIOD) + 4 * PERIOD))


def like_short(depths):
    last = len(short_result()) - 1
    return np.select([depths == 0, depths == DEPTH // 2 - 1], [0, last], 1 + (depths - 1) % PERIOD)


def count_right(block, block_info):
    wanted = short_result()[like_short(np.arange(*block_info[0]["array-location"][0]))]
    return np.full((1, 1, 1), np.count_nonzero(block == wanted))


@pytest.fixture
def client(tmp_path):
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    settings = {
        "temporary-directory": str(tmp_path),
        "distributed.deploy.lost-worker-timeout": "10m",  # a crowded machine is slow to replace one
        "distributed.worker.profile.enabled": False,
    }
    workers = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": WORKER_BYTES}
    with (
        dask.config.set(settings),
        distributed.LocalCluster(**loopback, **workers) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_a_volume_of_four_times_the_memory_survives_the_loss_of_a_worker(client, tmp_path):
    volume = da.map_blocks(
        partial(read_block, tmp_path), chunks=CHUNKS, meta=np.empty((0,) * 3, "f4")
    )
    result = network(volume)
    right = result.map_blocks(count_right, chunks=(1, 1, 1), meta=np.empty((0,) * 3, int)).sum()

    futures = client.compute([right, *tw.moments(result)])
    right, mean, variance = (future.result(timeout=900) for future in futures)

    limits = [worker["memory_limit"] for worker in client.scheduler_info()["workers"].values()]
    assert max(limits) == WORKER_BYTES
    assert volume.nbytes == 4 * 2 * WORKER_BYTES
    assert (tmp_path / "killed").exists()
    # One that outgrew its limit would have been replaced too.
    assert len(list(tmp_path.glob("*.worker"))) <= 3
    assert right == result.size
    short = short_result().astype(np.float64)
    first, second = (
        (short**n).mean((1, 2))[like_short(np.arange(DEPTH // 2))].mean() for n in (1, 2)
    )
    np.testing.assert_allclose([mean, variance], [first, second - first**2], 1e-6)
