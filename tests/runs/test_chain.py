"""One model through everything."""

import signal

import numpy as np
import pytest
from helpers.processes import Child, saved_steps
from helpers.support import gap

import jaxres


@pytest.mark.slow
def test_caffe_to_onnx_by_way_of_a_killed_run_pruning_and_splitting(real_data, tmp_path, oracle):
    paths = [
        p
        for name in ("cat", "dog", "ship", "truck")
        for p in sorted((real_data / "cifar10/train" / name).iterdir())[:150]
    ]
    table = tmp_path / "labels.csv"
    table.write_text("path,label\n" + "".join(f"{path},{path.parent.name}\n" for path in paths))
    source = next((real_data / "checkpoints/caffe").glob("*.caffemodel"))
    arguments = [
        "finetune",
        table,
        "--from",
        source,
        "--channels",
        "rgb",
        "--epochs",
        6,
        "--out",
        tmp_path / "run",
    ]
    first = Child(arguments, tmp_path / "first.log", devices=1)
    assert first.until(lambda: saved_steps(tmp_path / "run"))
    first.signal(signal.SIGKILL).wait(None)
    assert "Resuming" in Child(arguments, tmp_path / "second.log", devices=2).wait()

    jaxres.prune(tmp_path / "run", table, macs=0.6, epochs=4, out=tmp_path / "pruned")
    run = jaxres.split(tmp_path / "pruned", table, groups="1-2-2", epochs=4, out=tmp_path / "split")
    assert run.metrics["top1"] > 0.7
    jaxres.export(tmp_path / "split", tmp_path / "a.onnx")
    batch = run.model.preprocess(map(jaxres.read_image, paths))
    np.save(tmp_path / "a.in.npy", batch.transpose(0, 3, 1, 2))
    oracle("onnx_runtime.py", tmp_path)
    logits = np.load(tmp_path / "a.out.npy")
    assert gap(logits, run.model(batch)) < 1e-5
    assert [run.model.classes[i] for i in logits.argmax(1)] == [
        one["label"] for one in jaxres.predict(run.model, paths)
    ]
