"""Recycled results."""

import pytest

from tests.support.outside import require_module

torch = require_module("torch")
twt = require_module("tilewright.interop.torch")
memory = require_module("tilewright.interop.torch._core.memory")

MIB = 1 << 20


def new(recycler, size=MIB):
    return recycler.new_tensor((size,), (1,), torch.uint8)


def test_a_result_takes_the_memory_of_one_that_is_gone():
    x = torch.ones(MIB)
    twt.release_memory()
    address = twt.elementwise(x).data_ptr()
    intruder = torch.empty_like(x)

    assert twt.elementwise(x).data_ptr() == address != intruder.data_ptr()
    assert memory.recycler.kept_bytes == x.nbytes
    twt.release_memory()
    assert memory.recycler.kept_bytes == 0


@pytest.mark.parametrize(
    "hold",
    [
        lambda y: y,
        lambda y: y[5:],
        lambda y: y.detach().numpy(),
        lambda y: y.untyped_storage(),
        lambda y: y.__dlpack__(),
        lambda y: (y * torch.ones(1, requires_grad=True)).grad_fn,
    ],
    ids=["tensor", "view", "array", "storage", "capsule", "saved"],
)
def test_memory_that_anything_still_holds_is_not_reused(hold):
    recycler = memory.Recycler(8 * MIB)
    address, held = (y := new(recycler)).data_ptr(), hold(y)
    del y

    assert new(recycler).data_ptr() != address
    assert held is not None


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.resize_(2 * MIB),
        lambda y: y.untyped_storage().resize_(0),
        torch.Tensor.share_memory_,
    ],
)
def test_memory_that_was_resized_or_shared_is_not_reused(change):
    change(new(recycler := memory.Recycler(8 * MIB)))

    storage = new(recycler).untyped_storage()

    assert storage.nbytes() == MIB and storage.resizable() and not storage.is_shared()


def test_what_is_kept_is_bounded():
    recycler = memory.Recycler(8 * MIB)
    for size in range(MIB, MIB + 20):
        new(recycler, size)
    assert recycler.kept_bytes <= 2 * (MIB + 20)

    held = [new(recycler) for _ in range(12)]

    assert len({tensor.data_ptr() for tensor in held}) == 12
    assert 7 * MIB <= recycler.kept_bytes <= 8 * MIB
