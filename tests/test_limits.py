"""A container's limits, from files as Linux writes them."""

import os

import psutil
import pytest

from jaxres import limits

MB = 2**20
DOCKER = {
    "cpu.max": "150000 100000",
    "memory.max": 500 * MB,
    "memory.high": "max",
    "memory.current": 400 * MB,
    "memory.stat": f"anon {100 * MB}\nactive_file {100 * MB}\ninactive_file {200 * MB}",
}
SLURM = {f"job/{name}": value for name, value in DOCKER.items()} | {
    "job/step/cpu.max": "max 100000",
    "job/step/memory.max": "max",
}
VERSION_1 = {
    "cpu/cpu.cfs_quota_us": 200000,
    "cpu/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 500 * MB,
    "memory/memory.usage_in_bytes": 400 * MB,
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {300 * MB}",
}


@pytest.fixture
def container(tmp_path, monkeypatch):
    def container(membership, files):
        for name, value in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")
        monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(limits, "_GROUPS", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)), raising=False)

    return container


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", DOCKER),
        ("0::/job/step", SLURM),
        ("4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc", VERSION_1),
    ],
)
def test_cores_and_memory_follow_the_control_group(container, membership, files):
    container(membership, files)
    assert (limits.cores(), limits.free_memory()) == (2, 400 * MB)


def test_without_a_limit_they_are_the_machines(container):
    container("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000})
    assert limits.cores() == 96
    assert limits.free_memory() == pytest.approx(psutil.virtual_memory().available, rel=0.5)
