"""Times one call of ours beside its peers, after comparing their outputs."""

import ctypes
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch_detops as detops
from tests.memory import status_bytes

ROUNDS = 9
SECONDS_PER_TURN = 0.03
# OpenMP and peers' pools spin for a while after a call, on cores that the next contender needs.
SETTLE_SECONDS = 0.02
# A peer this much slower than another cannot be the fastest, so its first timing stands.
HOPELESS = 5
# The target of every case without one of its own, once the fastest peer takes this long.
FLOOR, FLOOR_FROM_SECONDS = 2, 100e-6


@dataclass
class Peer:
    """`run` is timed. `agrees(ours, theirs)` compares what the two calls returned."""

    run: Callable[[], Any]
    agrees: Callable[[Any, Any], bool]
    sets_ratio: bool = True  # if not, its time is only reported


@dataclass
class Case:
    ours: Callable[[], Any]
    peers: dict[str, Peer]
    target: float | None = None  # the ratio to the fastest peer; None for FLOOR
    describe: Callable[[Any], str] = lambda result: ""


# Cases are made on demand, so that filtering by name costs nothing.
Cases = Iterator[tuple[str, Callable[[], Case]]]


@dataclass
class Result:
    own_target: float | None
    note: str
    ours: float
    peers: dict[str, float]
    peak_bytes: int
    disagreeing: list[str]
    rivals: list[str]  # the peers that set the ratio

    @property
    def ratio(self) -> float | None:
        return min(self.peers[name] for name in self.rivals) / self.ours if self.rivals else None

    @property
    def target(self) -> float | None:
        """The general floor does not apply where the cost of any call rivals the peer's time."""
        too_quick = min(self.peers.values(), default=0) < FLOOR_FROM_SECONDS
        return self.own_target or (None if too_quick else FLOOR)

    @property
    def missed(self) -> bool:
        return self.target is not None and (self.ratio or 0) < self.target

    @property
    def ok(self) -> bool:
        return not self.disagreeing and not self.missed


def peak_memory(call: Callable[[], Any]) -> int:
    """How far one call raises the resident set, its outputs included. Needs Linux and glibc."""
    gc.collect()
    detops.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    result = call()
    peak = status_bytes("VmHWM")
    del result
    return max(peak - before, 0)


def _turn(call: Callable[[], Any]) -> float:
    """The median time of the calls that fit in one turn."""
    time.sleep(SETTLE_SECONDS)
    times = []
    end = time.perf_counter() + SECONDS_PER_TURN
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(
    case: Case, rounds: int = ROUNDS, peak: Callable[[Callable[[], Any]], int] = peak_memory
) -> Result:
    """Contenders take turns, so that a noisy moment cannot fall on one of them alone."""
    result = case.ours()
    disagreeing = [name for name, peer in case.peers.items() if not peer.agrees(result, peer.run())]
    ours = [_turn(case.ours)]
    peers = {name: [_turn(peer.run)] for name, peer in case.peers.items()}
    fastest = min((times[0] for times in peers.values()), default=0)
    for _ in range(rounds - 1):
        ours.append(_turn(case.ours))
        for name, times in peers.items():
            if times[0] < max(HOPELESS * fastest, SECONDS_PER_TURN) and sum(times) < 10:
                times.append(_turn(case.peers[name].run))
    medians = {name: statistics.median(times) for name, times in peers.items()}
    memory = peak(case.ours)
    rivals = [name for name, peer in case.peers.items() if peer.sets_ratio]
    return Result(
        case.target,
        case.describe(result),
        statistics.median(ours),
        medians,
        memory,
        disagreeing,
        rivals,
    )


TABLE_HEAD = (
    "| Case | Ours, ms | Peers, ms | Ratio | Target | Peak MiB |\n"
    "| --- | ---: | --- | ---: | ---: | ---: |"
)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def table_row(name: str, result: Result) -> str:
    peers = [
        f"{peer} {_milliseconds(seconds)}" + (" **DIFFERS**" if peer in result.disagreeing else "")
        for peer, seconds in sorted(result.peers.items(), key=lambda item: item[1])
    ]
    cells = [
        f"{name} ({result.note})" if result.note else name,
        _milliseconds(result.ours),
        ", ".join(peers),
        f"{result.ratio:.1f}x" if result.ratio else "",
        (f"{result.target:g}x" if result.target else "") + (" **missed**" if result.missed else ""),
        f"{result.peak_bytes / 2**20:.1f}",
    ]
    return f"| {' | '.join(cells)} |"
