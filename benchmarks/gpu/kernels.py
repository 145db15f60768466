"""Where a call's time on the card goes, by torch's profiler."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from tests.nvcc import short_name

CALLS, LISTED = 3, 8
TABLE_HEAD = "| Case | Launches | Busy, µs | Longest kernels, µs |\n| --- | ---: | ---: | --- |"


def table_row(name: str, call: Callable[[], Any]) -> str:
    """Copies count as launches."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recording:
        for _ in range(CALLS):
            call()
    events = [e for e in recording.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    times: dict[str, float] = defaultdict(float)
    for event in events:
        times[re.sub(r".*::", "", short_name(event.name))] += event.device_time / CALLS
    longest = sorted(times, key=times.__getitem__, reverse=True)[:LISTED]
    listing = ", ".join(f"`{kernel}` {times[kernel]:.0f}" for kernel in longest)
    return f"| {name} | {len(events) // CALLS} | {sum(times.values()):.0f} | {listing} |"
