"""Every model of timm's ResNet family either matches or is refused by name.

At its full size, a model must be refused or have timm's parameter count. Its logits are then compared at a
smaller depth, or for Big Transfer at a smaller width.
"""

import json
import shutil

import numpy as np
import pytest
from helpers.support import command, gap

import jaxres

PARTS, BATCH = 2, 16
SOME_MATCHED = {"resnet50", "resnet200d", "seresnext101_32x8d", "resnetv2_101x1_bit"}
SOME_REFUSED = {"resnetblur50", "resnetaa50", "ecaresnet50d"}


def smaller(name):
    return {"channels": [128] * 4} if "_bit" in name else {"layers": [2, 1, 1, 1]}


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_no_model_loads_as_the_wrong_network(oracle, tmp_path, capsys, part):
    oracle("timm_registry.py", tmp_path / "full", part, PARTS)
    taken, refused, gaps = [], [], {}
    for folder in sorted((tmp_path / "full").iterdir()):
        facts, _ = command(capsys, "inspect", folder)
        if "problem" in facts:
            assert folder.name in facts["problem"].replace(str(folder), "")
            refused.append(folder.name)
        else:
            assert facts["params"] == int((folder / "params").read_text()), folder.name
            taken += [folder.name] * ("inception" not in folder.name)  # Its logits have their own test.

    for start in range(0, len(taken), BATCH):
        names = taken[start : start + BATCH]
        oracle("torch_models.py", tmp_path / "small", *(f"timm:{n}:{json.dumps(smaller(n))}" for n in names))
        for number, name in enumerate(names):
            with np.load(tmp_path / f"small/{number}/expected.npz") as expected:
                logits = jaxres.load(tmp_path / f"small/{number}")(expected["odd"])
                gaps[name] = gap(logits, expected["odd_logits"])
        shutil.rmtree(tmp_path / "small")
    print(
        f"{len(taken)} load, within {max(gaps.values()):.1e}; {len(refused)} are refused: {' '.join(refused)}"
    )
    assert not {name: difference for name, difference in gaps.items() if not difference < 1e-4}
    assert not SOME_MATCHED & set(refused)
    assert not SOME_REFUSED & set(taken)
