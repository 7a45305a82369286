"""3×3 mosaics of COCO photos, with their annotations: large pictures whose objects are small."""

import json

from PIL import Image

from tests.support.material import shared

SIDE = 3
CELL = (640, 480)


def build_mosaics(folder):
    """Writes JPEGs into `folder` and returns their annotations in COCO's form.

    Photos go by name, each stretched to a cell, as the network stretches a single photo. Cells
    left over in the last mosaic are black.
    """
    coco = json.loads(shared("coco/instances.json").read_text())
    photos = sorted(coco["images"], key=lambda photo: photo["file_name"])
    images, annotations = [], []
    for number, first in enumerate(range(0, len(photos), SIDE**2), start=1):
        mosaic = Image.new("RGB", (SIDE * CELL[0], SIDE * CELL[1]))
        for cell, photo in enumerate(photos[first : first + SIDE**2]):
            corner = (cell % SIDE * CELL[0], cell // SIDE * CELL[1])
            with Image.open(shared("coco/images") / photo["file_name"]) as opened:
                mosaic.paste(opened.convert("RGB").resize(CELL, Image.Resampling.BICUBIC), corner)
            annotations += [
                _moved(annotation, photo, corner) | {"image_id": number}
                for annotation in coco["annotations"]
                if annotation["image_id"] == photo["id"]
            ]
        name = f"mosaic-{number:02}.jpg"
        mosaic.save(folder / name, quality=95)
        size = {"width": mosaic.width, "height": mosaic.height}
        images.append({"id": number, "file_name": name, **size})
    return coco | {"images": images, "annotations": annotations}


def _moved(annotation, photo, corner):
    scale_x, scale_y = CELL[0] / photo["width"], CELL[1] / photo["height"]
    x, y, width, height = annotation["bbox"]
    box = [corner[0] + x * scale_x, corner[1] + y * scale_y, width * scale_x, height * scale_y]
    return annotation | {"bbox": box, "area": annotation["area"] * scale_x * scale_y}
