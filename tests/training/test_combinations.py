"""The options of `finetune` also work in the commands that build on it, and in an accelerator's precisions."""

import numpy as np
import pytest
from helpers import scenes
from helpers.support import QUICK

import jaxres

MANY = {
    "bfloat16": {
        "ema": 0.9,
        "accumulate": 2,
        "remat": True,
        "clip": 1,
        "mixup": 0.2,
        "unfreeze": {"stem": 0.3},
    },
    "float16": {"optimizer": "sgd", "layer_decay": 0.8, "balance": True, "freeze_norms": True, "patience": 3},
}


@pytest.mark.parametrize("precision", MANY)
@pytest.mark.parametrize(("call", "own"), [("prune", {"keep": 0.5}), ("split", {"groups": "1-2-2"})])
def test_pruning_and_splitting_take_them(call, own, precision, tiny, photos, tmp_path):
    whole = jaxres.replace_head(tiny, ["blue", "green", "red"])
    options = QUICK | MANY[precision] | own | {"max_steps": 3, "train_size": 12, "precision": precision}
    getattr(jaxres, call)(whole, photos, out=tmp_path, **options)
    assert jaxres.load(tmp_path).params < whole.params
    assert np.isfinite(jaxres.evaluate(tmp_path, photos, quiet=True)["loss"])


def test_segmentation_trains_in_bfloat16(base, tmp_path):
    data = scenes.write(tmp_path, sizes=((40, 56),))
    options = QUICK | {"max_steps": 2, "batch_size": 4, "precision": "bfloat16", "ema": 0.9, "remat": True}
    assert np.isfinite(jaxres.finetune(base, data, model="icnet", **options).metrics["loss"])
