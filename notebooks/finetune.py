# %% [markdown]
# # Fine-tune a ResNet on your own photos
#
# You need a folder with one subfolder of images for each class. On Colab, first choose a GPU under
# *Runtime > Change runtime type*, and put a checkout of jaxres in the file browser as `jaxres-source`.

# %%
import importlib.util
import subprocess
import sys

CHECKOUT = "./jaxres-source"  # Or its address, as git+https://...
if importlib.util.find_spec("jaxres") is None:
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", CHECKOUT], check=True)

# %% [markdown]
# ## Your photos
#
# Set `PHOTOS` to your folder. For Google Drive, run `from google.colab import drive; drive.mount("/content/drive")`
# and use paths under `/content/drive/MyDrive`. With `OUT` there too, a run survives a lost connection.

# %%
PHOTOS = ""
OUT = "runs/photos"
OPTIONS = {}  # Any flag of `jaxres finetune`, such as {"epochs": 10, "freeze": ["stem"]}.

# %% [markdown]
# Until you set it, handwritten zeros, ones and twos from scikit-learn stand in.

# %%
import pathlib

from PIL import Image
from sklearn.datasets import load_digits

if not PHOTOS:
    PHOTOS, OUT, OPTIONS = "digits", "runs/digits", {"size": 32, "epochs": 2, "flip": False}
    digits = load_digits(n_class=3)
    for number, (ink, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = pathlib.Path(PHOTOS, str(label))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 - ink * 15).astype("uint8")).save(folder / f"{number}.png")

# %% [markdown]
# ## Train
#
# The model gets a head for your classes, and every layer is trained. If you stop the cell, running it again resumes.

# %%
import jaxres

model = jaxres.load("timm/resnet18.a1_in1k")
run = jaxres.finetune(model, PHOTOS, out=OUT, **OPTIONS)
run

# %% [markdown]
# ## What changed

# %%
jaxres.diff(model, run.model)

# %% [markdown]
# ## Use it, today or tomorrow
#
# The run's folder holds the network, its preprocessing and your class names.

# %%
trained = jaxres.load(OUT)
photo = next(
    path for path in pathlib.Path(PHOTOS).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png")
)
print(jaxres.predict(trained, photo))
Image.fromarray(jaxres.read_image(photo)).resize((128, 128))
