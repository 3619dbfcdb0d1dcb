"""Where a run keeps its images, and that its result does not depend on it."""

import jax
import numpy as np
import psutil
import pytest
from helpers.support import QUICK, changed

import jaxres
from jaxres.data.reader import Reader
from jaxres.feeding.resident import Resident
from jaxres.runs import keeping

ON_DEVICES, ON_DISK = "stay on the devices", "Keeping the decoded training images"


@pytest.fixture
def finetune(tiny, photos, tmp_path, monkeypatch, capsys):
    """Returns the run, what it said, and how many images it decoded."""
    decode, decoded = Reader._decode, []
    monkeypatch.setattr(Reader, "_decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [])
    monkeypatch.setattr(keeping.Disk, "found", lambda: keeping.Disk(tmp_path / "images"))
    (tmp_path / "images").mkdir()

    def finetune(out, **options):
        decoded.clear()
        run = jaxres.finetune(tiny, photos, out=tmp_path / out, **QUICK | {"quiet": False} | options)
        return run, capsys.readouterr().err, len(decoded)

    return finetune


@pytest.fixture
def accelerator(monkeypatch):
    """Gives the devices a limit of memory, as a GPU's allocator states it."""
    return lambda limit, used=0: monkeypatch.setattr(
        keeping, "_memory", lambda _: {"bytes_limit": limit, "bytes_in_use": used}
    )


def test_memory_the_disk_and_no_cache_give_one_model(finetune, tmp_path, accelerator):
    in_memory, said, _ = finetune("memory")
    assert ON_DISK not in said
    accelerator(10**9)
    uncached, said, most = finetune("none", cache_gb=0)
    assert ON_DEVICES not in said
    assert not list((tmp_path / "images").iterdir())
    (first, said, once), (second, _, again) = (finetune(out, cache_gb=1e-9) for out in ("first", "second"))
    assert ON_DISK in said
    assert str(tmp_path / "images") in said
    assert once - again == 36 + 12
    assert once < most
    assert not any(changed(run.model, in_memory.model) for run in (uncached, first, second))


def test_a_set_that_fits_stays_on_the_devices_and_trains_alike(finetune, accelerator):
    streamed, said, _ = finetune("host")
    assert ON_DEVICES not in said
    accelerator(10**9)
    resident, said, _ = finetune("devices")
    assert ON_DEVICES in said
    np.testing.assert_allclose(resident.metrics["loss"], streamed.metrics["loss"], rtol=1e-2)


@pytest.mark.parametrize("cause", ["the step needs the room", "something else has it", "it fails"])
def test_a_set_that_does_not_fit_streams(finetune, accelerator, monkeypatch, cause):
    def full(*_):
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes."
        )

    accelerator(10**9, used=(10**9 - 1000) * (cause == "something else has it"))
    if cause == "it fails":
        monkeypatch.setattr(Resident, "_uploaded", full)
    elif cause == "the step needs the room":
        monkeypatch.setattr("jaxres.runs.compiling.Compiler.finish", lambda *_: 8 * 10**8)
    run, said, _ = finetune("run")
    assert ON_DEVICES not in said
    assert run.metrics["steps"] == QUICK["max_steps"]


def test_a_set_that_its_sample_shows_not_to_fit_is_not_decoded_for_the_devices(
    finetune, accelerator, monkeypatch
):
    accelerator(10**9)
    monkeypatch.setattr(keeping, "_LARGEST_CANVAS", 0.5)
    monkeypatch.setattr(keeping, "_sizes", lambda *_: pytest.fail("It is decoded."))
    assert ON_DEVICES not in finetune("run")[1]


def test_a_long_run_keeps_small_images_on_a_lone_cpu_device(monkeypatch):
    assert keeping.cpu_room(10**6, 2) == 0
    monkeypatch.setattr(jax, "devices", lambda devices=jax.devices(): devices[:1])  # noqa: B008
    assert [keeping.cpu_room(shown, size) for shown, size in ((10**6, 2), (10**6, 0), (10**3, 2))] == [
        2e9,
        0,
        0,
    ]
