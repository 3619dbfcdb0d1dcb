"""python experiments/ry_new_head.py ResNet-L50.ckpt flowers/ --out runs/ry

Gives a checkpoint of ry/tensorflow-resnet a head for the data's classes, and trains all of its layers. The
.meta file, whose graph TensorFlow can no longer differentiate, is not needed: the network follows from the
tensors. The run holds the new head too, and opens by itself.
"""

import argparse

import jax
import numpy as np

import jaxres


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data")
    parser.add_argument("--out", required=True)
    parser.add_argument("--dialect", help="ry-caffe runs the released weights as Caffe trained them")
    for flag in ("--size", "--batch-size", "--max-steps"):
        parser.add_argument(flag, type=int)
    options = vars(parser.parse_args(argv))
    start = jaxres.load(options.pop("checkpoint"), dialect=options.pop("dialect"))

    run = jaxres.finetune(start, options.pop("data"), **options)
    trained = jaxres.load(options["out"])

    print(f"head: {start.num_classes} classes before, {trained.num_classes} now")
    for part, before in start.variables["params"].items():
        if part != "head":
            same = jax.tree.leaves(jax.tree.map(np.array_equal, before, trained.variables["params"][part]))
            print(f"{part}: {same.count(False)} of {len(same)} tensors trained")
    print(f"top-1 {run.metrics['top1']:.1%} after {run.metrics['steps']} steps")


if __name__ == "__main__":
    main()
