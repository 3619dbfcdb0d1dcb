"""python experiments/caffe_convert.py ResNet-50-model.caffemodel --prototxt ResNet-50-deploy.prototxt --out resnet50

Converts a Caffe network without Caffe, saves it, loads it again, and checks that the logits are the same.
"""

import argparse

import numpy as np

import jaxres


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caffemodel")
    parser.add_argument("--prototxt")
    parser.add_argument("--mean-image")
    parser.add_argument("--out", required=True)
    arguments = parser.parse_args(argv)

    converted = jaxres.load(
        arguments.caffemodel, prototxt=arguments.prototxt, mean_image=arguments.mean_image
    )
    print(converted)
    jaxres.save(converted, arguments.out)
    reloaded = jaxres.load(arguments.out)

    # From pixels, so that the preprocessing has to survive too.
    shape = (2, *converted.preprocessing.size, converted.preprocessing.bands)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    before, after = (np.asarray(model(model.preprocess(pixels))) for model in (converted, reloaded))
    if not np.array_equal(before, after):
        raise SystemExit(f"The logits of {arguments.out} differ by up to {np.abs(before - after).max():.3g}.")
    print(f"{arguments.out} gives the same logits.")


if __name__ == "__main__":
    main()
