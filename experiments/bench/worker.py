"""What both sides' workers do once they have a step to time."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

ROUND_SECONDS = float(os.environ.get("BENCH_ROUND_SECONDS", 1))
TINY_DEPTHS, TINY_WIDTHS = (1, 1, 1, 1), (64, 8, 8, 8)
"""Those of the network `tiny`, a ResNet for trying the benchmark itself. timm fixes the stem's width at 64."""


def side_of(network: str) -> int:
    """The size of its images."""
    return 32 if network in ("tiny", "resnet20") else 224


def timed(step: Callable[[], Any], wait: Callable[[Any], Any], count: int) -> float:
    """The seconds that each of so many steps takes. A device queues them, so only the last is waited for."""
    began = time.perf_counter()
    for _ in range(count):
        result = step()
    wait(result)
    return (time.perf_counter() - began) / count


def serve(step: Callable[[], Any], wait: Callable[[Any], Any], facts: Callable[[], dict[str, Any]]) -> None:
    """Warms up and prints its facts. Then, for each line of input, prints the seconds that a step takes."""
    timed(step, wait, 2)  # The second step may compile too, as it is the first to meet an optimiser's state.
    first = timed(step, wait, 1)
    count = max(round(ROUND_SECONDS / first), 1)
    print(json.dumps(facts() | {"first": first}), flush=True)
    for _ in sys.stdin:
        # A virtual machine takes back an idle process's memory, which a running loop never meets.
        timed(step, wait, 1)
        print(timed(step, wait, count), flush=True)
