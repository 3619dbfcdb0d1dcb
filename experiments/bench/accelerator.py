"""make check-accelerator, or python experiments/bench/accelerator.py [PART ...] [--data FOLDER] [--weights SOURCE]

Checks jaxres on this machine's GPU or TPU, measures the benchmark's GPU rows, and writes one JSON file.
It installs nothing and needs no network. docs/limits.md lists the parts.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import importlib.util
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable

import numpy as np
from run import COMMAND, HERE, OURS, PEER, Row, by_turns, compared, loop_over_step, summary, whole

CHECKS = [sys.executable, f"{HERE}/checks.py"]
if importlib.util.find_spec("timm"):
    PEER = [sys.executable, *PEER[1:]]
PREPARING = {"setup": 60, "timm": 40}
CHECKING = {"parity": 130, "bfloat16": 130, "float16": 130, "resume": 130}
TIMING = {"loop-files": 110, "loop-memory": 70, "finetune": 160, "step": 200}
BUDGETS = PREPARING | CHECKING | TIMING
"""The most seconds of each part, within the whole command's."""
SECONDS = 525
TOLERANCES = {"float32": 3e-5, "float16": 1e-2, "bfloat16": 5e-2, "loss": 3e-5, "statistics": 3e-5}
TOLERANCES |= {"gradients": 5e-2}  # Rounding flips some ReLUs, so even two CPUs differ by about 1%.


@dataclasses.dataclass(frozen=True)
class Scale:
    photos: int = 1000
    steps: int = 160
    rounds: int = 5
    runs: int = 2
    large_network: str = "resnet50"
    small_network: str = "resnet20"
    batch: int = 128
    small_images: int = 50_000


SMALL = Scale(
    photos=64,
    steps=32,
    rounds=2,
    runs=1,
    large_network="tiny",
    small_network="tiny",
    batch=8,
    small_images=80,
)


class Parts:
    """Each public method is a part. It runs in a process of its own, in the folder that all of them share.

    Its workers run one after another, so JAX and PyTorch never hold the device at once.
    """

    def __init__(self, given: argparse.Namespace) -> None:
        self.given, self.scale = given, SMALL if given.small else Scale()
        self.source, self.photos = f"{given.model}.safetensors", given.data or "photos"
        self.machine, self.peer = _found("setup"), _found("timm")
        before_ampere = self.machine.get("capability", "").split(".")[0] in ("5", "6", "7")
        self.precision = "float16" if before_ampere else "bfloat16"
        # Drawn weights cannot learn real photos in a short run.
        self.learning = [self.source, self.photos if given.weights else "photos", str(self.scale.steps)]

    def setup(self) -> Row:
        found = _ask(*CHECKS, "prepare", self.given.model, str(self.scale.photos), self.given.weights or "")
        if found["platform"] == "cpu" and not self.given.small:
            error = f"JAX in {sys.executable} sees no GPU or TPU. Name another Python, or pass --small."
            return found | {"status": "failed", "reason": error}
        return found

    def timm(self) -> Row:
        if not os.path.exists(PEER[0]):
            return {"status": "skipped", "reason": "timm is neither in this Python nor in .peers."}
        return _ask(*PEER, "logits", self.source, "images.npy", "timm.npy")

    def parity(self) -> Row:
        """Each figure is the norm of a difference, over that of the reference."""
        found = _ask(*CHECKS, "compute", self.source, "device.npz", "float32", "bfloat16", "float16")
        _ask(*CHECKS, "compute", self.source, "cpu.npz", JAX_PLATFORMS="cpu")
        ours, cpu = np.load("device.npz"), np.load("cpu.npz")
        gaps = {name: _gap(ours[name], cpu.get(name, cpu["float32"]), TOLERANCES[name]) for name in ours}
        row: Row = {"against_cpu": dict(gaps), "against_timm": self.peer.get("reason")}
        if self.peer["status"] == "passed":
            gaps["timm"] = row["against_timm"] = _gap(
                ours["float32"], np.load("timm.npy"), TOLERANCES["float32"]
            )
        faults = [f"{name} is off by {own['gap']}." for name, own in gaps.items() if not own["within"]]
        if found["platform"] != self.machine["platform"]:
            faults.append(f"JAX fell back to the {found['platform']}.")
        return row | _verdict(faults)

    def bfloat16(self) -> Row:
        return _learned(_ask(*CHECKS, "finetune", *self.learning, "bfloat16"))

    def float16(self) -> Row:
        return _learned(_ask(*CHECKS, "finetune", *self.learning, "float16"))

    def resume(self) -> Row:
        if (status := subprocess.run([*CHECKS, "killed", *self.learning]).returncode) != -signal.SIGKILL:
            raise SystemExit(f"The run that was to be killed ended with status {status}.")
        found, faults = _ask(*CHECKS, "resumed", *self.learning), []
        if not 0 < found["resumed_from"] < found["steps"] == self.scale.steps:
            faults.append(f"It went from step {found['resumed_from']} to step {found['steps']}.")
        if self.machine["platform"] == "cpu" and not found["bit_identical"]:
            faults.append("On a CPU it must be bit-identical.")
        return _learned(found, *faults)

    def loop_files(self) -> Row:
        return self._loop(self.scale.large_network, self.photos)

    def loop_memory(self) -> Row:
        return self._loop(self.scale.small_network, str(self.scale.small_images))

    def finetune(self) -> Row:
        """The whole commands. Each side's last run counts, as it finds compiled code and cached files."""
        command = [*COMMAND, "finetune", self.photos, "--from", self.source, "--json", "--quiet"]
        command += ["--max-steps", str(self.scale.steps), "--no-report"] * self.given.small
        row: Row = {"first_run_seconds": {}, "results": {}}

        def last(side: str, commands: list[list[str]]) -> list[float]:
            runs = [whole(own) for own in commands]
            row["first_run_seconds"][side], row["results"][side] = runs[0][0], json.loads(runs[-1][1])
            return [runs[-1][0]]

        ours = last("jaxres", [[*command, "--out", f"run{number}"] for number in range(self.scale.runs)])
        peer = [[*PEER, "finetune", self.source, self.photos, "0", self.precision]] * self.scale.runs
        measure = f"finetune {self.given.model}, second run"
        return self._over_timm(measure, "s", ours, lambda: last("peer", peer)) | row

    def step(self) -> Row:
        name, batch = self.scale.large_network, self.scale.batch

        def speeds(side: list[str], *how: str) -> list[float]:
            command = [*side, "train", name, str(batch), self.precision, *how]
            return [batch / own for own in by_turns({"": (command, {})}, self.scale.rounds)[""]["seconds"]]

        measure = f"train {name}, {self.precision}"
        return self._over_timm(
            measure, "images/s", speeds(OURS), lambda: speeds(PEER, "compiled", "channels-last")
        )

    def _loop(self, name: str, data: str) -> Row:
        return _held_to(0.9, loop_over_step(name, self.scale.batch, data, self.scale.rounds, self.precision))

    def _over_timm(self, measure: str, unit: str, ours: list[float], peer: Callable[[], list[float]]) -> Row:
        """Ours is kept even if timm is missing, fails, or runs out of time."""
        alone = {"measure": measure, "unit": unit, "jaxres": summary(ours)}
        print(json.dumps(alone), flush=True)
        if self.peer["status"] != "passed":
            return alone | {"status": "skipped", "reason": self.peer["reason"]}
        if self.peer["platform"].replace("cuda", "gpu") != self.machine["platform"]:
            return alone | {"status": "skipped", "reason": f"PyTorch sees no {self.machine['platform']}."}
        return _held_to(1.0, compared(measure, unit, ours, peer()))


def _found(part: str) -> Row:
    path = pathlib.Path(f"{part}.json")
    return json.loads(path.read_text()) if path.exists() else {}


def _ask(*command: str, **environment: str) -> Row:
    found: Row = json.loads(whole(list(command), **environment)[1].splitlines()[-1])
    return found


def _gap(ours: np.ndarray, reference: np.ndarray, tolerance: float) -> Row:
    gap = float(np.linalg.norm(ours.astype(float) - reference) / np.linalg.norm(reference.astype(float)))
    return {"gap": gap if np.isfinite(gap) else str(gap), "tolerance": tolerance, "within": gap <= tolerance}


def _verdict(faults: list[str]) -> Row:
    return {"status": "failed", "reason": " ".join(faults)} if faults else {}


def _learned(found: Row, *faults: str) -> Row:
    """A run must get rid of half of the mistakes of a guess."""
    least = (1 + 1 / found["classes"]) / 2
    own = [] if found["top1"] >= least else [f"Its top-1 is {found['top1']:.2f}, under {least:.2f}."]
    return found | _verdict([*faults, *own])


def _held_to(least: float, row: Row) -> Row:
    return row | {"must_reach": least, "status": "passed" if row["ratio"] >= least else "slow"}


class Session:
    """Runs parts within their budgets, and rewrites the JSON file after each."""

    def __init__(self, given: argparse.Namespace, folder: pathlib.Path, names: list[str]) -> None:
        self.given, self.folder, self.began = given, folder, time.monotonic()
        self.parts: dict[str, Row] = {name: {"status": "not run"} for name in names}
        self.lock, self.ending = threading.Lock(), threading.Event()

    def run_all(self) -> None:
        self.write()
        for name in PREPARING:
            self.run(name, **self._cache(name))
            if self.parts["setup"]["status"] != "passed":
                return
        machine = self.parts["setup"]
        # Most of a check's time is compiling. A TPU takes one process at a time.
        has_room = machine["platform"] == "gpu" and machine["cores"] >= 8 and machine["memory_gb"] >= 16

        def check(name: str) -> None:
            """Side by side, XLA may choose other kernels for the same program, which `resume` must not be given."""
            self.run(
                name, XLA_PYTHON_CLIENT_PREALLOCATE="false", **self._cache(name if has_room else "checks")
            )

        with concurrent.futures.ThreadPoolExecutor(len(CHECKING) if has_room else 1) as pool:
            try:
                list(pool.map(check, CHECKING))
            except BaseException:
                self.ending.set()
                raise
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # timm uses only one.
        for name in TIMING:
            caches = self._cache("timing")
            if (
                caches and name != "finetune"
            ):  # So XLA tunes each convolution once. The command keeps its default.
                caches["JAX_COMPILATION_CACHE_DIR"] = f"{self.folder}/programs"
            self.run(name, CUDA_VISIBLE_DEVICES=first_gpu, **caches)

    def _cache(self, name: str) -> dict[str, str]:
        """A new cache, so that a first run is one. A small trial saves time with the cache that it is given."""
        shared = self.given.small and "JAXRES_CACHE" in os.environ
        return {} if shared else {"JAXRES_CACHE": f"{self.folder}/{name}-cache"}

    def run(self, name: str, **environment: str) -> None:
        if name not in self.parts:
            return
        began, stretch = time.monotonic(), self.given.seconds / SECONDS
        end = min(began + stretch * BUDGETS[name], self.began + self.given.seconds)
        output, errors = self.folder / f"{name}.out", self.folder / f"{name}.err"
        with output.open("w") as out, errors.open("w") as err:
            child = subprocess.Popen(
                [sys.executable, __file__, name, "--inside", json.dumps(vars(self.given))],
                cwd=self.folder,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        try:
            while (status := child.poll()) is None and time.monotonic() < end and not self.ending.wait(0.1):
                pass
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # With its workers.
            child.wait()
        lines = [
            line for line in output.read_text().splitlines() if line.startswith("{") and line.endswith("}")
        ]
        row = {"status": "passed"} | (json.loads(lines[-1]) if lines else {})
        if status != 0:
            log = errors.read_text(errors="replace").splitlines()[-30:]
            late = f"It had {max(end - began, 0):.0f} s. Run it alone, or raise --seconds."
            reason = late if status is None else "\n".join(log[-3:])
            row |= {"status": "out of time" if status is None else "failed", "reason": reason, "log": log}
        row["wall_seconds"] = round(time.monotonic() - began, 1)
        (self.folder / f"{name}.json").write_text(json.dumps(row))
        with self.lock:
            self.parts[name] = row
            self.write()
            figures = [
                f"{key} {row[key]:.3g}" for key in ("ratio", "top1", "drift", "data_wait") if key in row
            ]
            said = [row.get("device"), *figures, row.get("reason")]
            print(
                f"{name:12}{row['status']:12}{row['wall_seconds']:4.0f} s ", *filter(None, said), flush=True
            )

    def passed(self) -> bool:
        """A row that is slow or skipped is a finding, and no failure."""
        return all(row["status"] in ("passed", "slow", "skipped") for row in self.parts.values())

    def write(self) -> None:
        inputs = {key: getattr(self.given, key) or "drawn" for key in ("data", "weights")}
        report = {
            "passed": self.passed(),
            "device": self.parts["setup"].get("device"),
            "seconds": round(time.monotonic() - self.began, 1),
            "inputs": inputs | {"model": self.given.model, "small": self.given.small},
            "parts": self.parts,
        }
        pathlib.Path(self.given.json).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(self.given.json).write_text(json.dumps(report, indent=1))


def parsed() -> argparse.Namespace:
    parser, choices = argparse.ArgumentParser(description=__doc__), CHECKING | TIMING
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(choices)}; by default all")
    parser.add_argument(
        "--data", type=os.path.abspath, help="photos in train/CLASS and val/CLASS (default: drawn)"
    )
    parser.add_argument(
        "--weights", help="ImageNet weights of --model, as a file or a folder (default: drawn)"
    )
    parser.add_argument("--model", choices=["resnet18", "resnet50"], default="resnet18", help="to fine-tune")
    parser.add_argument(
        "--small", action="store_true", help="try this command with a tiny network, on any device"
    )
    parser.add_argument("--seconds", type=float, default=SECONDS, help="in all; the parts' budgets follow")
    parser.add_argument("--json", default="runs/accelerator.json")
    parser.add_argument("--inside", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.inside:
        return given
    if unknown := set(given.parts) - set(choices):
        parser.error(f"There is no part {unknown.pop()}. Choose from {', '.join(choices)}.")
    if given.data and not all(os.path.isdir(f"{given.data}/{part}") for part in ("train", "val")):
        parser.error(f"{given.data} needs the folders train and val.")
    if given.weights and os.path.exists(given.weights):
        given.weights = os.path.abspath(given.weights)
    given.model = "tiny" if given.small else given.model
    return given


def main() -> int:
    given = parsed()
    if given.inside:
        print(
            json.dumps(getattr(Parts(argparse.Namespace(**given.inside)), given.parts[0].replace("-", "_"))())
        )
        return 0
    paths = [str(HERE.parents[1]), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}
    os.environ |= {"BENCH_ROUND_SECONDS": "0.05"} if given.small else {}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with tempfile.TemporaryDirectory(prefix="jaxres-check-", ignore_cleanup_errors=True) as folder:
        names = [name for name in BUDGETS if name in PREPARING or name in (given.parts or BUDGETS)]
        session = Session(given, pathlib.Path(folder), names)
        session.run_all()
    print(f"{'Passed' if session.passed() else 'Failed'}. The details are in {given.json}.")
    return 0 if session.passed() else 1


if __name__ == "__main__":
    sys.exit(main())
