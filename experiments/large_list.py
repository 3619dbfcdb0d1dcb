"""python experiments/large_list.py

Times the start of `jaxres train` on a list of 1.3 million files in 21,841 classes, up to the moment when the
first batch is ready and compiling begins. The files are hard links to a few images.
"""

import os
import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np
from PIL import Image

ENTRIES, CLASSES, LINKS_EACH = 1_300_000, 21_841, 20_000
# Ends the process where the first batch would go to the devices.
CHILD = """
import os, sys
from jaxres.cli.main import main
from jaxres.training.parallel import Parallel
Parallel.place = lambda *_: os._exit(0)
main(sys.argv[1:])
sys.exit(1)
"""


def write(root: pathlib.Path) -> None:
    rng = np.random.default_rng(0)
    for label in range(CLASSES):
        (root / f"n{label:08}").mkdir()
    with open(root / "train.txt", "w") as listing:
        for i in range(ENTRIES):
            if i % LINKS_EACH == 0:
                original = f"{root}/{i}.JPEG"
                Image.fromarray(rng.integers(0, 256, (38, 50, 3), np.uint8)).resize((500, 375)).save(original)
            label = i * CLASSES // ENTRIES
            name = f"n{label:08}/n{label:08}_{i}.JPEG"
            os.link(original, f"{root}/{name}")
            listing.write(f"{name} {label}\n")


def main(folder: str) -> None:
    root = pathlib.Path(folder)
    if not (root / "train.txt").exists():
        write(root)
    command = ["train", f"{root}/train.txt", "--model", "resnet18", "--out", f"{root}/run"]
    began, child = time.perf_counter(), subprocess.Popen([sys.executable, "-c", CHILD, *command])
    _, status, usage = os.wait4(child.pid, 0)
    print(
        f"Status {status}: {time.perf_counter() - began:.1f} s, {usage.ru_maxrss / 1024:.0f} MB at the peak"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1] if sys.argv[1:] else temporary)
