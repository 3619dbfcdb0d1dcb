"""Images that are not 8-bit. The oracle is the 8-bit picture that each was made from."""

import json
import struct
import zlib

import numpy as np
import pytest
from helpers.support import QUICK, changed, command, refusal
from PIL import Image

import jaxres

LABELS = np.arange(16) % 4
GREY = np.random.default_rng(0).integers(0, 256, (16, 16, 16), "u1")
GREY[LABELS == 0] //= 20  # A dark class, which has to stay dark.
COLOUR = np.random.default_rng(1).integers(0, 256, (16, 16, 16, 3), "u1")
FORMS = {
    "10 bits": lambda x: x.astype("u2") * 4,
    "11 bits": lambda x: x.astype("u2") * 8,
    "12 bits": lambda x: x.astype("u2") * 16,
    "14 bits": lambda x: x.astype("u2") * 64,
    "16 bits": lambda x: x.astype("u2") * 257,
    "8 bits in 16": lambda x: x.astype("u2"),
    "int32": lambda x: x.astype("i4") * 16,
    "24 bits": lambda x: x.astype("i4") * 65793,
    "signed": lambda x: x.astype("i4") * 16 - 1024,
    "narrow": lambda x: x.astype("u2") * 4 + 30000,
    "floats to 1": lambda x: x.astype("f4") / 255,
    "floats to 255": lambda x: x.astype("f4"),
    "floats to 4095": lambda x: x.astype("f4") * (4095 / 255),
    "floats around 0": lambda x: x.astype("f4") / 127.5 - 1,
    "small floats": lambda x: x.astype("f4") * 1e-5,
}
TWELVE = FORMS["12 bits"](GREY)


def write(root, pictures):
    for index, (picture, label) in enumerate(zip(pictures, LABELS, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(root / f"{label}/{index}.tif")
    return root


def loss_of(model, pictures):
    logits = np.asarray(model(model.preprocess(list(pictures))), float)
    return pytest.approx(np.mean(np.logaddexp.reduce(logits, 1) - logits[np.arange(16), LABELS]), rel=1e-5)


def probability(model, image, **options):
    return jaxres.predict(model, image, **options)[0]["probability"]


def with_range(model, *within):
    return model.replace(preprocessing=model.preprocessing.replace(pixel_range=within))


@pytest.mark.parametrize("form", FORMS)
def test_a_set_scores_as_its_8_bit_twin_in_files_and_in_memory(tiny, tmp_path, form):
    deep = FORMS[form](GREY)
    assert jaxres.evaluate(tiny, write(tmp_path, deep))["loss"] == loss_of(tiny, GREY)
    assert jaxres.evaluate(tiny, (deep, LABELS))["loss"] == loss_of(tiny, GREY)
    assert probability(tiny, list(deep)) == probability(tiny, list(GREY))


def test_the_range_is_stored_and_then_reads_dark_files_and_8_bit_ones(tiny, tmp_path):
    run = jaxres.finetune(tiny, write(tmp_path / "deep", TWELVE), out=tmp_path / "run", **QUICK)
    twin = jaxres.finetune(tiny, write(tmp_path / "twin", GREY), out=tmp_path / "other", **QUICK)
    assert not changed(run.model, twin.model)
    assert twin.model.preprocessing.pixel_range is None
    Image.fromarray(TWELVE[0]).save(tmp_path / "dark.png")
    jaxres.export(run.out, tmp_path / "model.safetensors")
    for source in (run.out, tmp_path / "model.safetensors"):
        assert jaxres.load(source).preprocessing.pixel_range == (0, 4095)
        assert probability(source, tmp_path / "dark.png") == probability(twin.model, GREY[0])
    assert jaxres.evaluate(run.out, tmp_path / "twin")["loss"] == loss_of(twin.model, GREY)
    assert jaxres.evaluate(run.out, (TWELVE // 16, LABELS))["loss"] == loss_of(twin.model, GREY // 16)
    assert np.array_equal(run.model.preprocess(TWELVE), twin.model.preprocess(GREY))


@pytest.mark.parametrize(
    "cut",
    [
        lambda *given: jaxres.prune(*given, keep=0.5, criterion="l1", refit=False, epochs=0),
        lambda *given: jaxres.split(*given, groups="2", grouping="random", epochs=0).model,
    ],
    ids=["prune", "split"],
)
def test_pruning_and_splitting_use_and_store_the_range(tiny, cut):
    deep = cut(tiny, (TWELVE, LABELS))
    assert deep.preprocessing.pixel_range == (0, 4095)
    assert not changed(deep, cut(tiny, (GREY, LABELS)))


def test_without_a_stored_range_a_dark_file_is_read_like_those_beside_it(tiny, tmp_path):
    for index, picture in enumerate(TWELVE):
        Image.fromarray(picture).save(tmp_path / f"{index}.png")
    assert probability(tiny, tmp_path / "0.png") == probability(tiny, GREY[0])
    assert np.array_equal(jaxres.read_image(tmp_path / "1.png")[..., 0], GREY[1])
    assert np.array_equal(jaxres.read_image(tmp_path / "0.png", pixel_range=(0, 4095))[..., 0], GREY[0])


def test_a_given_range_is_a_window_that_the_model_keeps(tiny, base, tmp_path, capsys):
    data = write(tmp_path / "scans", GREY.astype("i4") * 2 - 200)
    command(capsys, "convert", "--pixel-range", -100, 155, base, tmp_path / "model")
    windowed = (GREY.astype(int) * 2 - 100).clip(0, 255).astype("u1")
    assert jaxres.evaluate(tmp_path / "model", data)["loss"] == loss_of(tiny, windowed)
    for pictures in (GREY / 255, FORMS["16 bits"](GREY)):
        with pytest.raises(jaxres.JaxresError, match="would be blank"):
            jaxres.evaluate(tmp_path / "model", (pictures, LABELS))
    assert "black and then" in refusal(capsys, "evaluate", base, data, "--pixel-range", 9, 1)


@pytest.mark.parametrize(("stored", "form"), [(4095, "16 bits"), (65535, "12 bits")])
def test_data_of_another_depth_than_the_models_is_a_question(tiny, stored, form):
    model, data = with_range(tiny, 0, stored), (FORMS[form](GREY), LABELS)
    with pytest.raises(jaxres.JaxresError, match=f"trained on pixels from 0 to {stored}.*--pixel-range"):
        jaxres.evaluate(model, data)
    assert jaxres.evaluate(model, (GREY / 255, LABELS))["loss"] == loss_of(tiny, GREY)
    assert jaxres.finetune(model, data, **QUICK).model.preprocessing.pixel_range == (0, 65535 + 4095 - stored)


@pytest.mark.parametrize(
    ("dtype", "marker", "read"), [("u2", 65535, 255), ("i4", -9999, 0), ("f4", np.nan, 0)]
)
def test_a_dead_pixel_does_not_set_the_range(tiny, dtype, marker, read):
    deep, twin = TWELVE.astype(dtype), GREY.copy()
    deep[1, 0, 0], twin[1, 0, 0] = marker, read
    assert jaxres.evaluate(tiny, (deep, LABELS))["loss"] == loss_of(tiny, twin)


@pytest.mark.parametrize(
    ("pictures", "message"),
    [
        ([*TWELVE[:-1], FORMS["16 bits"](GREY[-1])], "would be black"),
        ([*TWELVE[:-4], *map(FORMS["16 bits"], GREY[-4:])], "would be black"),
        ([*TWELVE[:-1], GREY[-1] / 255], "float64 ones .* would be black"),
        ((COLOUR - 120.0) / 58, "normalised already"),
    ],
)
def test_images_that_no_range_reads_are_refused(tiny, pictures, message):
    with pytest.raises(jaxres.JaxresError, match=f"{message}.*--pixel-range"):
        jaxres.evaluate(tiny, (pictures, LABELS))


def png_of(values):
    """A 16-bit RGB file, which Pillow does not write."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR" + struct.pack(">2I5B", 16, 16, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def tiff_of(values, order, deflate):
    data = values.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {
        256: 16,
        257: 16,
        258: 16,
        259: 8 if deflate else 1,
        262: 2,
        273: 122,
        277: 3,
        278: 16,
        279: len(data),
    }
    entries = b"".join(struct.pack(f"{order}2HI2H", tag, 3, 1, value, 0) for tag, value in tags.items())
    return {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HIH", 42, 8, 9) + entries + bytes(4) + data


@pytest.mark.parametrize("how", [None, ("<", False), (">", False), ("<", True), (">", True)], ids=str)
def test_colour_files_keep_all_of_their_16_bits(tiny, how):
    stored = [tiff_of(own, *how) if how else png_of(own) for own in FORMS["12 bits"](COLOUR)]
    assert jaxres.evaluate(tiny, (stored, LABELS))["loss"] == loss_of(tiny, COLOUR)


@pytest.mark.parametrize("form", ["floats to 1", "floats to 255", "floats around 0", "12 bits"])
def test_batches_of_pixels_are_recognised(tiny, form):
    batches = [(FORMS[form](COLOUR[i : i + 4]), LABELS[i : i + 4]) for i in range(0, 16, 4)]
    for data in (batches, iter(batches)):
        assert jaxres.evaluate(tiny, data)["loss"] == loss_of(tiny, COLOUR)


def test_batches_of_float_pixels_train_as_their_bytes_do(tiny):
    first, second = (
        jaxres.finetune(tiny, [(own, LABELS)], val=[(own, LABELS)], **QUICK) for own in (COLOUR, COLOUR / 255)
    )
    assert not changed(first.model, second.model)
    assert first.metrics["loss"] == second.metrics["loss"]


@pytest.mark.parametrize(
    ("batches", "message"),
    [([COLOUR - 115.5], "normalised for another model"), ([COLOUR / 255, COLOUR * 1.0], "unlike the first")],
)
def test_batches_on_an_unknown_scale_are_refused(tiny, batches, message):
    with pytest.raises(jaxres.JaxresError, match=message):
        jaxres.evaluate(tiny, ((batch, LABELS) for batch in batches))


def test_a_run_that_stored_no_range_is_known_again(tiny, tmp_path):
    data, out = (TWELVE, LABELS), tmp_path / "run"
    first = jaxres.finetune(tiny, data, out=out, pixel_range=(0, 65535), **QUICK)
    about = json.loads((out / "run.json").read_text())
    del about["identity"]["inputs"]["preprocessing"]["pixel_range"]
    (out / "run.json").write_text(json.dumps(about))
    assert jaxres.finetune(tiny, data, out=out, **QUICK).metrics == first.metrics
