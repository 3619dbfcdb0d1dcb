"""The commands, as a user runs them."""

import http.server
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from helpers.support import changed, command, flat, refusal, write_classes

import jaxres
from jaxres.cli.main import main


def in_new_process(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment, timeout=240, check=False
    )


def test_finetune_then_evaluate_predict_inspect_and_convert(base, photos, tmp_path, capsys):
    run = tmp_path / "run"
    result, said = command(
        capsys, "finetune", photos, "--from", base, "--out", run, "--batch-size", 8, "--epochs", 8
    )
    assert {"count", "loss", "top1", "top5", "params", "macs", "seconds"} <= result.keys()
    assert "images/s" in said
    assert "\x1b" not in said

    scored = json.loads(
        in_new_process("-m", "jaxres", "evaluate", run, photos, "--json", JAX_NUM_CPU_DEVICES="3").stdout
    )
    assert scored.pop("intervals").keys() == result["intervals"].keys()
    assert scored == pytest.approx({key: result[key] for key in scored}, rel=1e-5)

    image = photos / "val/red/0.png"
    predictions = command(capsys, "predict", run, image, photos / "val/blue", "--batch-size", 2)[0][
        "predictions"
    ]
    model = jaxres.load(run)
    odds = np.exp(model(model.preprocess([jaxres.read_image(image)])))
    assert predictions[0] == {
        "image": str(image),
        "label": "red",
        "probability": pytest.approx(odds.max() / odds.sum()),
    }
    assert len(predictions) == 5

    command(capsys, "convert", run, tmp_path / "copy")
    assert not changed(jaxres.load(tmp_path / "copy"), model)
    facts, _ = command(capsys, "inspect", tmp_path / "copy")
    assert [facts[key] for key in ("format", "classes", "params")] == [
        "jaxres",
        model.classes,
        result["params"],
    ]
    for arguments in (["inspect", run, "--tensors"], ["diff", base, run]):
        assert main(list(map(str, arguments))) == 0
        assert "stage2" in capsys.readouterr().out


def test_keywords_flags_and_the_config_file_name_the_same_run(tiny, base, photos, tmp_path, capsys):
    options = {
        "max_steps": 2,
        "batch_size": 8,
        "freeze": ["stem", "**/bias"],
        "lr": 1e-3,
        "lr_scale": {"head": 3},
    }
    run = jaxres.finetune(tiny, photos, out=tmp_path / "run", flip=False, **options)
    assert not changed(jaxres.select(run.model, "stem"), jaxres.select(tiny, "stem"))
    flags = (
        "--max-steps 2 --batch-size=8 --freeze stem --freeze **/bias --lr 1e-3 --lr-scale head=3 --no-flip"
    )
    assert (
        "already finished"
        in command(capsys, "finetune", photos, "--from", base, "--out", run.out, *flags.split())[1]
    )
    (tmp_path / "a.yaml").write_text(
        f"from: {base}\ndata: {photos}\nout: {run.out}\nmax-steps: 99\nBatch_Size: 8\n"
        "freeze: [stem, '**/bias']\nlr: 1e-3\nlr_scale: {head: 3}\nno-flip: true\nquiet: no\n"
    )
    assert (
        "already finished"
        in command(capsys, "finetune", "--config", tmp_path / "a.yaml", "--max-steps", 2)[1]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("finetune emty --out run", "does not exist. Did you mean 'empty'"),
        ("finetune empty --out run", "holds no images"),
        ("finetune one --out run", "only one class with images, 'cats'"),
        ("finetune one/cats --out run", "no class folders"),
        ("finetune two", "--out is missing"),
        ("finetune two --out run --epoch 3", "Did you mean '--epochs'"),
        ("finetune two --out run --lr fast", "--lr cannot be 'fast'"),
        ("finetune two --out run --rename a", "PATH=VALUE"),
        ("finetune two --out run --config no.yaml", "Cannot read no.yaml"),
        ("finetune two --out run --processes 2", "go together"),
        ("finetune two --out one", "--overwrite"),
        ("finetune two --out run --from model.pth", "does not exist"),
        ("finetunes", "Did you mean 'finetune'"),
        ("predict BASE no.jpg", "does not exist"),
        ("predict BASE empty", "holds no images"),
        ("predict BASE text.jpg", "Cannot read the image text.jpg"),
        ("convert BASE one", "--overwrite"),
    ],
)
def test_a_mistake_gets_one_paragraph_and_status_2(base, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(write_classes(tmp_path, {"empty": 0, "one/cats": 2, "two/a": 2, "two/b": 2}))
    (tmp_path / "text.jpg").write_text("not a picture")
    assert message in refusal(capsys, *(base if word == "BASE" else word for word in arguments.split()))
    assert not (tmp_path / "run").exists()


class NotFound(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)


@pytest.mark.parametrize(("online", "message"), [(True, "has no such model"), (False, "cannot be reached")])
def test_an_unknown_hub_id_and_no_network(photos, tmp_path, online, message):
    with http.server.HTTPServer(("127.0.0.1", 0), NotFound) as hub:
        if online:
            threading.Thread(target=hub.serve_forever, daemon=True).start()
        else:
            hub.server_close()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_CACHE": str(tmp_path),
            "NO_PROXY": "*",
        }
        done = in_new_process(
            "-m",
            "jaxres",
            "finetune",
            photos,
            "--from",
            "timm/nothing",
            "--out",
            tmp_path / "a",
            **environment,
        )
        if online:
            hub.shutdown()
    assert (done.returncode, done.stdout, done.stderr.splitlines()[-1][:8]) == (2, "", "jaxres: "), (
        done.stderr
    )
    assert "Traceback" not in done.stderr
    assert message in done.stderr


def test_a_script_without_a_main_guard_trains_after_jax_has_started(base, photos, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, jax, jaxres\njax.numpy.ones(2).sum()\n"
        "print(jaxres.finetune(*sys.argv[1:], max_steps=6, batch_size=8, workers=4).metrics['steps'])"
    )
    assert in_new_process(tmp_path / "script.py", base, photos, TMPDIR=str(tmp_path)).stdout == "6\n"


def test_importing_and_help_load_nothing_heavy():
    code = (
        "import sys, contextlib, jaxres.cli.main\n"
        "with contextlib.suppress(SystemExit): jaxres.cli.main.main(['finetune', '--help'])\n"
        "print({'jax', 'flax', 'numpy', 'PIL'} & set(sys.modules))"
    )
    printed = in_new_process("-c", code).stdout
    assert "--freeze PATH" in printed
    assert printed.endswith("set()\n")
    assert all(getattr(jaxres, name) for name in jaxres.__all__)


@pytest.mark.slow
def test_the_demo_learns_the_digits_with_every_layer(tmp_path, capsys):
    result, _ = command(capsys, "demo", "--out", tmp_path)
    assert result["top1"] > 0.95
    start = jaxres.load("timm/resnet18.a1_in1k")
    assert changed(jaxres.load(tmp_path), start) == set(flat(start.variables))
