import io

import pytest

from mapdoctor.injob import images

Image = pytest.importorskip("PIL.Image")


@pytest.mark.parametrize(
    ("form", "mode", "options"),
    [
        ("PNG", "RGB", {}),
        ("JPEG", "RGB", {}),
        ("JPEG", "RGB", {"progressive": True, "icc_profile": bytes(70_000)}),
        ("GIF", "RGB", {}),
        ("BMP", "RGB", {}),
        ("WEBP", "RGB", {}),
        ("WEBP", "RGB", {"lossless": True}),
        ("WEBP", "RGBA", {}),
    ],
)
def test_a_header_gives_width_and_height(form, mode, options):
    file = io.BytesIO()
    Image.new(mode, (300, 70)).save(file, form, **options)
    assert images.dimensions(io.BytesIO(file.getvalue())) == (300, 70)
