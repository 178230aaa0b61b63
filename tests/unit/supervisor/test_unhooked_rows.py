"""Which rows a process without hooks is working on, read from the variables of its frames."""

import pytest
from records import LINE

from mapdoctor.supervisor.collect import unhooked
from mapdoctor.supervisor.collect.pyspy import PythonThread
from mapdoctor.wire.frames import Frame

BATCH = {"indices": "[500, 501, ...]", "offset": "2000", "len(indices)": "250"}


@pytest.mark.parametrize(
    ("call", "mask", "rows"),
    [
        pytest.param({"indices": "7", "offset": "2000"}, None, (2007, 1), id="map"),
        pytest.param(BATCH, None, (2500, 250), id="batched map, whose batch_size is hidden"),
        pytest.param(BATCH, {"batched": "False", "i": "37"}, (2537, 1), id="filter"),
        pytest.param(BATCH, {"batched": "True"}, (2500, 250), id="batched filter"),
    ],
)
def test_a_call_has_its_own_row_or_the_range_of_its_batch(call, mask, rows):
    frames = {"_map_single": {}, "apply_function": call, **({"get_indices_from_mask_function": mask} if mask else {})}
    stack = [Frame("/site-packages/datasets/arrow_dataset.py", 1, name) for name in frames]
    position = unhooked._position(PythonThread(1, stack=[*stack, LINE], variables=[*frames.values(), {}]))
    assert (position.row, position.step) == rows
