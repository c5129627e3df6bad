import pytest

from tests.helpers import list_images_by_identity


@pytest.fixture(scope="session")
def portraits(identity_directory):
    """Lists of at least four image paths, one per identity."""
    return list(list_images_by_identity(identity_directory, 4).values())
