# %% [markdown]
# # Surgery, and a training loop of your own
#
# Every operation takes a model and returns a new one.
# On Colab, first put a checkout of jaxres in the file browser as `jaxres-source`.

# %%
import importlib.util
import subprocess
import sys

CHECKOUT = "./jaxres-source"  # Or its address, as git+https://...
if importlib.util.find_spec("jaxres") is None:
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", CHECKOUT], check=True)

# %%
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxres

digits = load_digits(n_class=4)
images, labels = (255 - digits.images * 15).astype(np.uint8), digits.target

model = jaxres.load("timm/resnet18.a1_in1k", size=32)

# %% [markdown]
# ## Drop the last stage, read grey images, and add a head

# %%
mine = jaxres.cut(model, "stage3")
mine = jaxres.adapt_stem(mine, 1)
mine = jaxres.replace_head(mine, ["zero", "one", "two", "three"])
mine

# %% [markdown]
# ## Train it
#
# `make_step` gives the step that `finetune` uses, on all devices, with any optimiser of optax's.

# %%
train, test = slice(0, 600), slice(600, None)
batch, rng = mine.preprocess(list(images[train])), np.random.default_rng(0)

step = jaxres.make_step(mine, optax.adamw(optax.cosine_decay_schedule(3e-3, 60)), freeze=["stage1"])
state = step.init()
for number in range(60):
    chosen = rng.integers(len(batch), size=32)
    state, metrics = step(state, batch[chosen], labels[train][chosen])
    if number % 20 == 0:
        print(f"step {number}: loss {metrics['loss']:.3f}")
trained = step.model(state)
jaxres.evaluate(trained, (images[test], labels[test]))

# %% [markdown]
# ## See what moved
#
# The frozen stage has not, and neither have its batch-norm statistics.

# %%
jaxres.diff(mine, trained)

# %% [markdown]
# ## Or use plain Flax
#
# `model.module` is made of JAX's own operations, so every transformation works on it.

# %%
import jax

saliency = jax.jit(jax.grad(lambda x: trained.module.apply(trained.variables, x).max()))(batch[:1])
jaxres.save(trained, "models/digits", overwrite=True)
saliency.shape
