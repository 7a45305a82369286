"""What the page's tests do in the browser."""

import ast
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.server.protocols import scene

EDGES = "e => (r => [r.left, r.top, r.right, r.bottom])(e.getBoundingClientRect())"


def choose(page, files):
    chosen = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
    page.set_input_files("#files", chosen)


def settle(page):
    page.wait_for_selector("article")
    page.wait_for_selector("article[aria-busy=true]", state="detached")


def assert_drawn(page, result, card=0):
    """Where the browser has laid the boxes out, over the picture that it shows."""
    settle(page)
    article = page.locator("article").nth(card)
    image = article.locator("img")
    shown = image.evaluate("async i => (await i.decode(), [i.naturalWidth, i.naturalHeight])")
    assert shown == [result.width, result.height]
    left, top, right, bottom = image.evaluate(EDGES)
    scale = result.width / (right - left)
    assert (bottom - top) * scale == pytest.approx(result.height, abs=1)
    boxes = article.locator(".box")
    drawn = np.array(boxes.evaluate_all(f"all => all.map({EDGES})"))[::-1]
    np.testing.assert_allclose((drawn - [left, top] * 2) * scale, result.boxes, atol=0.5)
    captions = [text.rsplit(" ", 1) for text in boxes.all_text_contents()[::-1]]
    assert [label for label, _ in captions] == result.labels
    np.testing.assert_allclose([float(score) for _, score in captions], result.scores, atol=0.0051)


def copied(page, language):
    page.check(f"[value={language}]")
    page.click("#copy")
    page.wait_for_selector("#copy:text('Copied')")
    return page.evaluate("navigator.clipboard.readText()")


def run_both_calls(page, folder):
    """The results that the copied Python and the copied curl call print."""
    environment = os.environ | {"SSDSERVE_TOKEN": scene.TOKEN, "no_proxy": "*"}
    scene.program("curl")
    python, curl = (
        subprocess.check_output(command, cwd=folder, env=environment, text=True)
        for command in (
            [sys.executable, "-c", copied(page, "python")],
            ["sh", "-c", copied(page, "curl")],
        )
    )
    by_curl = [result for line in curl.splitlines() for result in json.loads(line)["results"]]
    return [ast.literal_eval(line) for line in python.splitlines()], by_curl
