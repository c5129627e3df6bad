import pytest
from PIL import Image

from recipes.clips import compose_frame
from tests.anonymization.visibility import BACKGROUND, LEFT_CENTER, RIGHT_CENTER
from tests.helpers import save_image


@pytest.fixture
def pair_pixels(probe_images):
    """The pixels of `a.png`, with Ann on the left and Bob on the right."""
    pixels = compose_frame(BACKGROUND, (probe_images["Ann"], LEFT_CENTER), (probe_images["Bob"], RIGHT_CENTER))
    save_image(Image.fromarray(pixels), "a.png")
    return pixels
