# %% [markdown]
# # Rescue an old checkpoint
#
# jaxres reads PyTorch, TensorFlow, Keras, Caffe and ONNX files without those frameworks, and executes nothing in them.
# On Colab, first put a checkout of jaxres in the file browser as `jaxres-source`.

# %%
import importlib.util
import subprocess
import sys

CHECKOUT = "./jaxres-source"  # Or its address, as git+https://...
if importlib.util.find_spec("jaxres") is None:
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", CHECKOUT], check=True)

# %% [markdown]
# Set `CHECKPOINT` to your file, or to the folder or prefix of TensorFlow's files. Until then an ONNX file stands in.

# %%
import numpy as np
from sklearn.datasets import load_digits

import jaxres

digits = load_digits(n_class=4)
images, labels = (255 - digits.images * 15).astype(np.uint8), digits.target

CHECKPOINT = ""
if not CHECKPOINT:
    CHECKPOINT = "old.onnx"
    jaxres.export("timm/resnet18.a1_in1k", CHECKPOINT, overwrite=True)

# %% [markdown]
# ## What is in it
#
# Read any lines that start with "assumed". They are what the file cannot say, each with the hint that overrides it.

# %%
command = [sys.executable, "-m", "jaxres", "inspect", CHECKPOINT]
print(subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout)

# %%
HINTS = {}  # Such as {"channels": "bgr", "mean": (104, 117, 123), "std": 1}.
model = jaxres.load(CHECKPOINT, **HINTS)
model

# %% [markdown]
# ## If the names are not the network's
#
# `restore` fills any network from any file. It accounts for every tensor, and its error gives the rule to add.

# %%
tensors = jaxres.rename(model, {"**": "encoder/**"})
try:
    jaxres.restore(model, tensors)
except jaxres.JaxresError as error:
    print(error)

# %%
model, report = jaxres.restore(model, tensors, rename={"encoder": ""})
report

# %% [markdown]
# ## Give it a new head, train it, and take it elsewhere
#
# Put a folder of your photos in place of the digits, and leave out the options that suit only them.

# %%
run = jaxres.finetune(model, (images, labels), size=32, epochs=2, flip=False)
jaxres.export(run.model, "rescued.onnx", overwrite=True)
run
