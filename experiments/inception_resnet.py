"""python experiments/inception_resnet.py inception_resnet_v2_2016_08_30.ckpt flowers/ --out runs/inception

Trains TF-slim's Inception-ResNet-v2 on all devices (a CPU counts as two), after showing that every weight
of the checkpoint was loaded. Its int64 `global_step` is training state, and no obstacle.
"""

import argparse
import os

import jaxres


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data")
    parser.add_argument("--out", required=True)
    for flag in ("--size", "--batch-size", "--max-steps"):
        parser.add_argument(flag, type=int)
    options = vars(parser.parse_args(argv))
    checkpoint, data = options.pop("checkpoint"), options.pop("data")
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
    import jax  # It reads the variable above.

    # The restore is strict, and accounts for each tensor on both sides.
    model, report = jaxres.restore(jaxres.load(checkpoint), checkpoint)
    print(report)
    if report["unused"]:
        raise SystemExit(f"The network has no place for {', '.join(report['unused'])}.")

    run = jaxres.finetune(model, data, **options)
    print(
        f"top-1 {run.metrics['top1']:.1%} after {run.metrics['steps']} steps on {jax.device_count()} devices"
    )


if __name__ == "__main__":
    main()
