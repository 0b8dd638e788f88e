"""Time a call beside its peers, and check that they agree."""

import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

CASES = {}


def close(ours, theirs, tolerance=1e-6):
    return all(np.allclose(a, b, rtol=tolerance, atol=tolerance) for a, b in zip(ours, theirs))


@dataclass
class Race:
    """Our call and its peers. `worth` is how much a result counts for, such as its ESS."""

    ours: Callable
    peers: dict[str, Callable]
    agree: Callable | None = close
    worth: Callable = field(default=lambda result: 1.0)


def add(group, name, setup):
    """Register a function that makes a `Race`. It runs in a process of its own."""
    CASES.setdefault(group, {})[name] = setup


def timed(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def warm(call):
    """Return the best of up to twenty runs, stopping after three seconds of them."""
    times = []
    while len(times) < 20 and sum(times) < 3:
        seconds, result = timed(call)
        times.append(seconds)
    return min(times), result


def peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def run(race):
    """Return our times, and those of the peer that gives the most in a second."""
    first, _ = timed(race.ours)
    seconds, ours = warm(race.ours)
    rivals = []
    for name, peer in race.peers.items():
        cold, theirs = timed(peer)
        # Compiling is a small part of a run this long.
        theirs_seconds, theirs = (cold, theirs) if cold > 40 else warm(peer)
        rivals.append((race.worth(theirs) / theirs_seconds, name, theirs_seconds, theirs))
    rate, name, theirs_seconds, theirs = max(rivals, key=lambda rival: rival[0])
    # A sampler's chains allocate outside Python's view.
    traced = [race.ours, race.peers[name]] if race.worth(theirs) == 1 else [race.ours]
    return {
        "first": first,
        "later": seconds,
        "bytes": [peak_bytes(call) for call in traced],
        "peer": name,
        "peer_seconds": theirs_seconds,
        "ratio": race.worth(ours) / seconds / rate,
        "worth": [race.worth(ours), race.worth(theirs)],
        "agree": race.agree and race.agree(ours, theirs),
    }
