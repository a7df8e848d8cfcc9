"""`PagedCache` follows its planes, and wrapping one again is safe."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import sieveops as so


def assign_data(plane, new):
    plane.data = new


@pytest.mark.parametrize("repoint", [assign_data, torch.utils.swap_tensors, torch.Tensor.set_])
@pytest.mark.parametrize("make", [so.PagedCache, so.PagedCache.wrap])
@pytest.mark.parametrize("pages", [2, 3])
def test_a_plane_that_is_pointed_elsewhere_is_read_and_written_there(device, repoint, make, pages):
    old, new = torch.ones(2, 4, 8, device=device), torch.full((pages, 4, 8), 2.0, device=device)
    cache, slots = make("fp32", old.detach()), torch.tensor([4 * pages - 1], device=device)
    for _ in range(2):
        so.store(cache, old[0, :1].clone(), slots)
        so.gather(cache, slots)
    repoint(cache.planes[0], new.detach())
    assert so.gather(cache, slots).tolist() == [[2] * 8]
    so.store(cache, old[0, :1] * 3, slots)
    assert (new[-1, -1].tolist(), old.unique().tolist()) == ([3] * 8, [1])


def test_a_second_plane_and_a_narrower_view_of_the_same_memory_are_followed(device):
    cache, slots = so.PagedCache.zeros("fp8", 2, 4, dim=8, device=device), torch.tensor([0, 7], device=device)
    so.store(cache, torch.ones(2, 8, device=device), slots)
    assert so.gather(cache, slots)[:, 0].tolist() == [1, 1]
    cache.planes[1].data = torch.tensor([4.0], device=device)
    assert so.gather(cache, slots)[:, 0].tolist() == [4, 4]
    cache.planes[0].data = cache.planes[0][:1]
    assert so.gather(cache, slots)[:, 0].tolist() == [4, 0]


def test_a_plane_that_no_longer_fits_its_format_is_refused():
    cache, slots = so.PagedCache.zeros("fp8_ds_mla", 2, 4), torch.tensor([0])
    so.gather(cache, slots)
    cache.planes[0].data = torch.zeros(2, 4, 600, dtype=torch.uint8)
    with pytest.raises(ValueError, match="must be 656 wide"):
        so.gather(cache, slots)


def test_wrap_holds_its_planes_and_remembers_none(device):
    slots = torch.tensor([5], device=device)
    for value in range(3):  # each plane may take the last one's address
        cache = so.PagedCache.wrap("fp32", torch.full((8, 4), float(value), device=device), page_size=4)
        assert so.gather(cache, slots).tolist() == [[value] * 4]
        storage = StorageWeakRef(cache.planes[0].untyped_storage())
        del cache
        gc.collect()
        assert storage.expired()


@pytest.mark.parametrize(
    "arguments", [{"format": "fp9"}, {"format": []}, {"page_size": True}, {"page_size": 1.0}, {"page_size": 3}]
)
def test_wrap_refuses_what_the_constructor_does(arguments):
    plane, given = torch.zeros(8, 4), {"format": "fp32", "page_size": 1} | arguments
    so.PagedCache.wrap("fp32", plane, page_size=1)
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        so.PagedCache.wrap(given["format"], plane, page_size=given["page_size"])
