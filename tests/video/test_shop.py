"""The guide's shop as it is printed, with a real RTSP server, a real broker and real footage."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from itertools import islice

import av
import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.server.protocols.scene import wait_for
from tests.support.material import ROOT
from tests.video.live import PASSWORD, RtspCamera, free_port, until, wait_for_port


def guide(language):
    shop = (ROOT / "docs/cameras.md").read_text(encoding="utf-8").partition("## A shop")[2]
    return shop.split(f"```{language}\n")[1].split("```")[0]


def started(stack, command, **settings):
    process = stack.enter_context(subprocess.Popen(command, start_new_session=True, **settings))
    stack.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
    return process


@pytest.fixture
def broker(stack, tmp_path):
    """Its port, and the events that a subscriber gets."""
    program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
    if not (program and shutil.which("mosquitto_sub")):
        pytest.skip("needs mosquitto and its clients on PATH")
    port = free_port()
    (tmp_path / "broker.conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\n")
    wait_for_port(port, started(stack, [program, "-c", tmp_path / "broker.conf"], stderr=-3))
    address = "-h", "127.0.0.1", "-p", str(port)
    subprocess.run(["mosquitto_pub", *address, "-t", "shop/ready", "-m", "{}", "-r"], check=True)
    subscriber = started(stack, ["mosquitto_sub", *address, "-t", "shop/#"], stdout=-1)
    subscriber.stdout.readline()  # the retained message, so it is listening
    return port, map(json.loads, subscriber.stdout)


def test_the_shop(stack, tmp_path, broker, vtest, yolox_model, mjpeg):
    with av.open(vtest) as container:  # two people cross the middle to the left, and none back
        walk = [frame.to_ndarray(format="rgb24") for frame in islice(container.decode(), 165, 190)]
    rtsp, yard = stack.enter_context(closing(RtspCamera(tmp_path))), mjpeg()
    rtsp.start(walk)
    port, events = broker
    cameras = re.sub(r'"rtsp://.*"', f'"{rtsp.url}"', guide("toml"))
    cameras = re.sub(r'"http://.*"', f'"{yard.url}"', cameras)
    (tmp_path / "shop.toml").write_text(cameras)
    (tmp_path / "yolox_nano").symlink_to(yolox_model)
    command = guide("sh").replace("9100", "0").replace("-h localhost", f"-h 127.0.0.1 -p {port}")
    command = command.replace("ssdserve", f"{sys.executable} -m ssdserve")
    shell = started(stack, ["bash", "-c", command], cwd=tmp_path, stderr=-1, text=True)
    url = until(shell.stderr, lambda line: "Metrics are at" in line).split()[-1]
    (video,) = [p for p in psutil.Process(shell.pid).children() if "ssdserve" in p.cmdline()]
    seen = []

    def await_events(*wanted):
        """Each is a source and a kind, and they may come in any order."""
        first = len(seen)
        while not set(wanted) <= {(e["source"], e["event"]) for e in seen[first:]}:
            seen.append(next(events))

    def metric(name, **labels):
        families = text_string_to_metric_families(requests.get(url, timeout=60).text)
        samples = [s for family in families for s in family.samples if s.name.endswith(name)]
        return {s.labels["camera"]: s.value for s in samples if labels.items() <= s.labels.items()}

    await_events(("door", "line_crossed"), ("till", "zone_left"))
    wait_for(lambda: metric("_up") == {"door": 1, "till": 1, "yard": 1})
    assert metric("crossings_total", line="entrance", direction="in")["door"] >= 1
    assert metric("objects_total", zone="queue", label="person")["till"] >= 1

    rtsp.stop()
    await_events(("door", "camera_down"), ("till", "camera_down"))
    assert metric("_up") == {"door": 0, "till": 0, "yard": 1}
    assert set(metric("objects_present").values()) == {0}
    rtsp.start(walk)
    await_events(("door", "camera_up"), ("till", "camera_up"))
    await_events(("door", "line_crossed"))

    calls = yard.requests
    (tmp_path / "shop.toml").write_text(cameras.replace("fps = 2", "fps = two"))
    video.send_signal(signal.SIGHUP)
    until(shell.stderr, lambda line: "stay as they were" in line and "not valid TOML" in line)
    edited = cameras.replace("lines.entrance", "lines.gate")
    (tmp_path / "shop.toml").write_text(re.sub(r"\[till\].*?\n\n", "", edited, flags=re.DOTALL))
    video.send_signal(signal.SIGHUP)
    while seen[-1].get("line") != "gate":
        await_events(("door", "line_crossed"))
    assert metric("_up") == {"door": 1, "yard": 1}
    assert yard.requests == calls

    video.send_signal(signal.SIGTERM)
    notes = shell.stderr.read()
    assert shell.wait() == 0  # which is mosquitto_pub's
    assert re.search(r"gate +person +[1-9]", notes)
    began = [(e["source"], e["track_id"]) for e in seen if e["event"] == "track_began"]
    assert len(began) == len(set(began))
    assert PASSWORD not in notes + str(seen)
