import numpy as np
import pytest
from PIL import Image


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Files of coloured blocks, in several sizes."""
    folder, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    paths = [folder / f"{number}.png" for number in range(8)]
    for number, path in enumerate(paths):
        blocks = Image.fromarray(random.integers(0, 256, (9, 11, 3), np.uint8))
        blocks.resize((90 + 23 * number, 170 - 11 * number), Image.Resampling.NEAREST).save(path)
    return paths
