"""A filter looks at the label alone, but the column "photo" is decoded for every row.

--fixed names the one column that the function needs, with input_columns.
"""

import io
import sys

import numpy as np
from datasets import Dataset, Features, Image, Value
from pace import scale_for
from PIL import Image as PILImage


def is_wanted(row):
    return row["label"] == 3


if __name__ == "__main__":
    tile = np.random.default_rng(13).integers(0, 255, size=(8, 8, 3), dtype=np.uint8)
    photo = io.BytesIO()
    PILImage.fromarray(np.tile(tile, (128, 128, 1))).save(photo, format="PNG")
    rows = round(scale_for(12, lambda: PILImage.open(photo).load()))
    ds = Dataset.from_dict(
        {"photo": [{"bytes": photo.getvalue(), "path": None}] * rows, "label": [i % 10 for i in range(rows)]},
        features=Features({"photo": Image(), "label": Value("int64")}),
    )
    if "--fixed" in sys.argv:
        print(ds.filter(lambda label: label == 3, input_columns="label", batch_size=25, num_proc=2))
    else:
        print(ds.filter(is_wanted, batch_size=25, num_proc=2))
