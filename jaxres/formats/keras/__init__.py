"""The files of Keras 1, 2 and 3, and the models in them."""
