"""What TensorBoard reads from a folder, as JSON: tensorboard_logs.py FOLDER OUT."""

import json
import pathlib
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

logs = EventAccumulator(sys.argv[1], {"scalars": 0, "images": 0}).Reload()
found = {tag: [[event.step, event.value] for event in logs.Scalars(tag)] for tag in logs.Tags()["scalars"]}
found |= {
    tag: [[e.step, e.encoded_image_string.hex()] for e in logs.Images(tag)] for tag in logs.Tags()["images"]
}
pathlib.Path(sys.argv[2]).write_text(json.dumps(found))
