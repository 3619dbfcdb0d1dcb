# %% [markdown]
# # Prune and split
#
# Two ways to make a trained network smaller. Both give an ordinary model.
# On Colab, first put a checkout of jaxres in the file browser as `jaxres-source`.

# %%
import importlib.util
import subprocess
import sys

CHECKOUT = "./jaxres-source"  # Or its address, as git+https://...
if importlib.util.find_spec("jaxres") is None:
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", CHECKOUT], check=True)

# %% [markdown]
# ## A model to start from
#
# Set `DATA` to a folder of your photos, and empty `OPTIONS`. Until then handwritten digits stand in.

# %%
import numpy as np
from IPython import display
from sklearn.datasets import load_digits

import jaxres

digits = load_digits(n_class=4)
images, labels = (255 - digits.images * 15).astype(np.uint8), digits.target

DATA, OPTIONS = (images, labels), {"size": 32, "epochs": 2, "flip": False}
whole = jaxres.finetune("timm/resnet18.a1_in1k", DATA, **OPTIONS)
whole

# %% [markdown]
# ## Prune to half the multiply-adds
#
# The channels that matter least on the data go. The rest is mended, and retrained with the whole model as its teacher.

# %%
small = jaxres.prune(whole.model, DATA, macs=0.5, out="runs/small", overwrite=True, **OPTIONS)
print(small)
display.Image("runs/small/widths.png")

# %% [markdown]
# ## Split it into a tree
#
# The last stage and the classifier become two branches, each with its own classes. Leave out `grouping` to learn them.

# %%
tree = jaxres.split(small, DATA, groups="1-2-2", grouping="clustered", **OPTIONS)
print(f"{tree.metrics['groups']}: {whole.model.params:,} parameters have become {tree.model.params:,}")
print(f"Open {tree.out}/report.html for the pictures.")
tree
