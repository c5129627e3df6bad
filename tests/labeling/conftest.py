import pytest
from PIL import Image

from tests.helpers import list_images_by_identity, run_command, save_image


@pytest.fixture
def album(identity_directory):
    """Save four images each of three identities as album/a0.png to album/c3.png, and embed them to album.h5."""
    for letter, paths in zip("abc", list_images_by_identity(identity_directory, 6).values(), strict=False):
        for number in range(4):
            save_image(Image.open(paths[number]), f"album/{letter}{number}.png")
    run_command("embed", "album", "-o", "album.h5")
    return "album.h5"
