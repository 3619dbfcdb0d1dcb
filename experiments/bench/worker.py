"""What both sides' workers do once they have a step to time."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

_LEAST_SECONDS = 1.0


def serve(step: Callable[[], Any], wait: Callable[[Any], Any], facts: Callable[[], dict[str, Any]]) -> None:
    """Warms up and prints its facts. Then, for each line of input, prints the seconds that a step takes."""

    def timed(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            result = step()
        wait(result)
        return (time.perf_counter() - began) / count

    timed(1)
    first = timed(1)
    count = max(round(_LEAST_SECONDS / first), 1)
    print(json.dumps(facts() | {"first": first}), flush=True)
    for _ in sys.stdin:
        timed(1)  # A virtual machine takes back an idle process's memory, which a running loop never meets.
        print(timed(count), flush=True)
