"""Finds the dataset indices of a DataLoader's batches, without disturbing it."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, SequentialSampler, Subset


def replay_sampler(loader: Any, batches: float, distributed: bool) -> list[list[Any]]:
    """The indices of each batch, or nothing if the sampler cannot tell them."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return []
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    # Each rank may then hold a dataset of its own, in which the same index is another image.
    if distributed and isinstance(getattr(sampler, "sampler", sampler), SequentialSampler):
        return []
    # The loader is still reading the sampler, which may keep a cursor or shuffle in place.
    try:
        sampler = copy.deepcopy(sampler, {id(data): data for data in _parts(loader.dataset)})
    except Exception:  # any object of the user's may refuse to be copied, in its own way
        return []
    limit = None if batches == float("inf") else int(batches)
    with isolate_rng(include_cuda=False):
        first, second = ([_listed(each) for each in islice(sampler, limit)] for _ in range(2))
    return first if first == second else []


def _parts(dataset: Any) -> Iterator[Any]:
    """It, and the datasets inside a Subset or a ConcatDataset."""
    yield dataset
    if isinstance(dataset, Subset | ConcatDataset):
        for inner in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            yield from _parts(inner)


def _listed(indices: Any) -> list[Any]:
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    return list(indices) if isinstance(indices, list | tuple | range) else [indices]
