"""Every Python that the tests start runs this first. Searching for garbage is a third of a framework's import."""

import atexit
import gc

gc.set_threshold(50_000, 20, 20)
atexit.register(gc.freeze)
