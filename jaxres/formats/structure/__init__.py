"""Finding a ResNet from the order, nesting and shapes of its tensors, whatever their names.

`stored` groups tensors into layers, `blocks` parses the convolutions, `norms` places the norms, `head` finds the
classifier, and `layouts` makes a network of each way in which they all fit.
"""
