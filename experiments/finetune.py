"""The default recipe's accuracy over several seeds.

    python experiments/finetune.py flowers/ --from timm/resnet18.a1_in1k --out runs/flowers-seeds

docs/performance.md has the results. Finished seeds are not trained again.
"""

import argparse
import statistics

import jaxres


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--from", dest="source", default="timm/resnet18.a1_in1k")
    parser.add_argument("--out", required=True)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()

    scores = []
    for seed in range(arguments.seeds):
        run = jaxres.finetune(arguments.source, arguments.data, out=f"{arguments.out}/seed{seed}", seed=seed)
        # The best model was chosen on the validation images, so the last one is the unbiased figure.
        scores.append(run.history[-1]["val"]["top1"])
        print(
            f"seed {seed}: best {run.metrics['top1']:.1%}, last {scores[-1]:.1%}, {run.metrics['seconds']:.0f} s"
        )
    print(f"mean of the last models: {statistics.mean(scores):.1%}")


if __name__ == "__main__":
    main()
