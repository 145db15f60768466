"""Exchanges between the ranks of torch.distributed."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


def count_ranks(group: Any) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def gather[T](function: Callable[[], T], group: Any) -> list[T]:
    """What `function` returns on each rank. If it fails on one, all raise and none waits."""
    value, error = None, None
    try:
        value = function()
    except Exception as caught:
        error = caught
    replies: list[Any] = [None] * count_ranks(group)
    # gloo's own threads fill the buffers, which they may not do to inference tensors.
    with torch.inference_mode(False):
        failure = error and (isinstance(error, ValueError), str(error))
        dist.all_gather_object(replies, (value, failure), group)
    if error:
        raise error
    for rank, (_, failure) in enumerate(replies):
        if failure:
            bad_input, text = failure
            raise (ValueError if bad_input else RuntimeError)(f"{text} (on rank {rank})")
    return [value for value, _ in replies]
