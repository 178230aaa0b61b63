"""The function returns PIL images, and `datasets` spends far longer compressing the column "scan" to PNG.

--fixed encodes each image in the function, with light compression, and returns its bytes.
"""

import io
import sys

import numpy as np
from datasets import Dataset, Features, Image, Value
from pace import scale_for
from PIL import Image as PILImage


def draw(seed):
    return PILImage.fromarray(np.random.default_rng(seed).integers(200, 204, size=(512, 512, 3), dtype=np.uint8))


def render(row):
    return {"scan": draw(row["seed"])}


def render_encoded(row):
    buffer = io.BytesIO()
    draw(row["seed"]).save(buffer, format="PNG", compress_level=1)
    return {"scan": {"bytes": buffer.getvalue(), "path": None}}


if __name__ == "__main__":
    rows = round(scale_for(12, lambda: draw(0).save(io.BytesIO(), format="PNG")))
    ds = Dataset.from_dict({"seed": range(rows)})
    if "--fixed" in sys.argv:
        print(ds.map(render_encoded, num_proc=2, features=Features({"seed": Value("int64"), "scan": Image()})))
    else:
        print(ds.map(render, num_proc=2))
