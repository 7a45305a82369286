"""The pictures, models and probes that the protocol tests share."""

import datetime
import io
import ipaddress
import json
import shutil
import time
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import requests
from PIL import Image, PngImagePlugin
from prometheus_client.parser import text_string_to_metric_families

from ssdserve.models.bundle.manifest import ClassLabel
from tests.support.tiny_model import tiny_bundle

TOKEN = "s3cret-token"
MARKUP = "<img src=x onerror=alert(1)>"
ODD_MODEL = "odd-labels"
MOST_IMAGES = 8
MOST_BYTES = 1_000_000
QUEUE_BYTES = 2_000_000
HALF, WHOLE = ([(0, 0), (right, 0), (right, 1), (0, 1)] for right in (0.5, 1))

# Each option, as a Python keyword and as the text of a parameter.
OPTIONS = [
    ({"min_score": 0.5}, {"min_score": ".5"}),
    ({"max_detections": 3}, {"max_detections": "3"}),
    ({"iou_threshold": 0, "min_score": 0.1}, {"iou_threshold": "0", "min_score": "0.1"}),
    ({"labels": ["cat", "bird"]}, {"labels": "cat, bird"}),
    ({"labels": ["dog"]}, {"labels": '["dog"]'}),
    ({"nms": "weighted", "min_score": 0.1}, {"nms": "weighted", "min_score": "0.1"}),
    ({"nms_topk": 2}, {"nms_topk": "2"}),
    (
        {"nms": "best_class", "force_suppress": True, "iou_threshold": 0.1},
        {"nms": "best_class", "force_suppress": "true", "iou_threshold": "0.1"},
    ),
    ({"label_min_scores": {"dog": 0.05}}, {"label_min_scores": '{"dog": 0.05}'}),
    ({"flip_horizontal": True}, {"flip_horizontal": "true"}),
    ({"flip_vertical": True}, {"flip_vertical": "1"}),
    (
        {"regions": {"door": (0, 0, 0.5, 1), "tür": (0.4, 0.1, 1, 0.9)}},
        {"regions": '{"door": [0, 0, 0.5, 1], "tür": [0.4, 0.1, 1, 0.9]}'},
    ),
    ({"zones": {"tür": HALF, "all": WHOLE}}, {"zones": json.dumps({"tür": HALF, "all": WHOLE})}),
    ({"ignore": [HALF]}, {"ignore": json.dumps([HALF])}),
    ({"tiles": (2, 3)}, {"tiles": "2x3"}),
    ({"tiles": (2, 2, 0.5)}, {"tiles": "2x2:0.5"}),
]


def picture(seed=0, size=(320, 240), kind="JPEG", orientation=1):
    cells = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = io.BytesIO()
    Image.fromarray(cells).resize(size, Image.Resampling.NEAREST).save(file, kind, exif=exif)
    return file.getvalue()


def tagged_png(tag):
    """For Pillow, with a word in it for `injection/sitecustomize.py`."""
    text, file = PngImagePlugin.PngInfo(), io.BytesIO()
    text.add_text("Comment", f"<tag {tag}>")
    Image.open(io.BytesIO(picture())).save(file, "PNG", pnginfo=text)
    return file.getvalue()


def odd_bundle():
    """Two labels in VOC's spelling and one of markup, with ids that are not their columns."""
    bundle = tiny_bundle(ODD_MODEL, seed=1)
    labels = (None, "sofa", "motorbike", None, MARKUP)
    classes = tuple(label and ClassLabel(10 * id, label) for id, label in enumerate(labels))
    return replace(bundle, manifest=msgspec.structs.replace(bundle.manifest, classes=classes))


def self_signed(folder, curve="SECP256R1"):
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(getattr(ec, curve)()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "cert").write_bytes(certificate.public_bytes(pem))
    (folder / "key").write_bytes(key.private_bytes(pem, form, serialization.NoEncryption()))
    return str(folder / "cert"), str(folder / "key")


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def metric(server, name, **labels):
    text = requests.get(f"http://{server.metrics_address}/metrics").text
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
