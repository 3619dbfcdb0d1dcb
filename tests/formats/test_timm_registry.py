"""Every model of timm's ResNet family either matches or is refused by name."""

import json
import shutil

import numpy as np
import pytest
from support import gap

import jaxres

LARGEST = 250e6
BATCH = 8


def smaller(name):
    return {"channels": [128] * 4} if "_bit" in name else {"layers": [1] * 4}


@pytest.mark.slow
def test_no_model_loads_as_the_wrong_network(oracle, tmp_path):
    oracle("timm_registry.py", tmp_path / "sizes.json")
    sizes = json.loads((tmp_path / "sizes.json").read_text())
    names, matched, refused, wrong = list(sizes), [], [], {}
    # The giants differ from their smaller kin only in depth and width, so they are made shallow or narrow.
    cases = [f"timm:{name}:{json.dumps(smaller(name) if sizes[name] > LARGEST else {})}" for name in names]
    for start in range(0, len(names), BATCH):
        oracle("torch_models.py", tmp_path / "models", *cases[start : start + BATCH])
        for number, name in enumerate(names[start : start + BATCH]):
            folder = tmp_path / "models" / str(number)
            try:
                model = jaxres.load(folder)
            except jaxres.JaxresError as error:
                assert name in str(error)
                refused.append(name)
                continue
            with np.load(folder / "expected.npz") as expected:
                difference = gap(model(expected["odd"]), expected["odd_logits"])
            matched.append(name) if difference < 1e-4 else wrong.update({name: difference})
        shutil.rmtree(tmp_path / "models")
    print(f"{len(matched)} match; {len(refused)} are refused: {' '.join(refused)}")
    assert not wrong
    assert {"resnet50", "resnet200d", "seresnext101_32x8d", "resnetv2_101x1_bit"} <= set(matched)
    assert {"resnetblur50", "resnetaa50", "ecaresnet50d"} <= set(refused)
