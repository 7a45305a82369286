"""Every query under deploy/, asked of a real Prometheus that scrapes a real server."""

import json
import re
import shutil
import signal
import socket
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import pytest
import requests

from tests.server.protocols.scene import program
from tests.server.rig import CPU, JPEG, refusal, running, wait_until
from tests.support.material import ROOT

yaml = pytest.importorskip("yaml")

ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
RULES = {
    rule["alert"]: rule["expr"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
}
DASHBOARD = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())


@pytest.fixture(scope="module")
def watched(tmp_path_factory, tiny_model):
    """A server that has had a little of every trouble."""
    command, folder = [program("prometheus")], tmp_path_factory.mktemp("monitoring")
    shutil.copytree(tiny_model, folder / "model")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def api(path, **query):
        with suppress(requests.ConnectionError, requests.JSONDecodeError):  # it is still starting
            reply = requests.get(f"http://{address}/api/v1/{path}", query).json()
            assert reply["status"] == "success", reply
            return reply["data"]

    def ask(query):
        found = (api("query", query=query) or {}).get("result", ())
        return [each for each in found if each["value"][1] != "NaN"]

    def answer(query):
        """Waits for one: a scrape that was too slow leaves every series empty for a while."""
        print(query)
        return wait_until(lambda: ask(query))

    with running(folder, "--model", folder / "model", *CPU, "--max-queued-images", 1) as rig:
        target = {"targets": [rig._metrics_address], "labels": {"namespace": "n", "pod": "p"}}
        config = {
            "global": {"scrape_interval": "200ms", "evaluation_interval": "500ms"},
            "rule_files": [str(ALERTS)],
            "scrape_configs": [{"job_name": "any", "static_configs": [target]}],
        }
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        command += [f"--web.listen-address={address}", "--log.level=warn"]
        with subprocess.Popen(command, cwd=folder) as prometheus:
            try:
                wait_until(lambda: ask("ssdserve_model_info"))
                rig.send(JPEG, b"text").result()
                refusal(rig.send(JPEG, timeout_ms=0))
                with rig.held() as slow:
                    refusal(rig.send(JPEG))
                    wait_until(
                        lambda: ask("count_over_time((ssdserve_queued_images == 1)[9s:100ms]) > 6")
                    )
                slow.result()
                (folder / "model/manifest.json").write_text("{")
                rig.process.send_signal(signal.SIGHUP)
                wait_until(
                    lambda: ask("ssdserve_load_failures > 0") and ask("ssdserve_images_total == 3")
                )
                yield SimpleNamespace(rig=rig, api=api, answer=answer)
            finally:
                prometheus.terminate()


def test_every_panel_and_variable_shows_something(watched):
    for target in (target for panel in DASHBOARD["panels"] for target in panel["targets"]):
        query = re.sub(r"\$(instance|model)", ".*", target["expr"])
        found = watched.answer(query.replace("$__rate_interval", "5m"))
        legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        assert legend - {"version"} <= found[0]["metric"].keys()  # a plain bundle has no number
    for variable in DASHBOARD["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert watched.api(f"label/{label}/values", **{"match[]": metric})


def test_the_autoscaler_gets_both_metrics(watched):
    (rule,) = yaml.safe_load((ROOT / "deploy/prometheus-adapter.yaml").read_text())["rules"][
        "custom"
    ]
    names = [each["metric"]["__name__"] for each in watched.answer(rule["seriesQuery"])]
    assert len(names) == 2
    for name in names:
        words = {"GroupBy": "pod", "Series": name, "LabelMatchers": 'namespace="n",pod="p"'}
        query = rule["metricsQuery"]
        for word, value in words.items():
            query = query.replace(f"<<.{word}>>", value)
        (found,) = watched.answer(query)
        assert 0 < float(found["value"][1]) <= 1


def test_every_alert_has_data_and_those_provoked_are_raised(watched):
    def raised():
        return {alert["labels"]["alertname"] for alert in watched.api("alerts")["alerts"]}

    for expression in RULES.values():
        watched.answer(expression.rsplit(" ", 2)[0])  # without its threshold
    troubles = {
        f"Ssdserve{n}" for n in ("Failing", "Overloaded", "Slow", "BadImages", "ReloadFailed")
    }
    wait_until(lambda: raised() == troubles)
    with watched.rig.flag("cold"):
        for deaths in (1, 2, 3):
            (worker,) = wait_until(watched.rig.workers)
            worker.kill()
            watched.rig.wait_for("restarts_total", deaths)
        wait_until(lambda: raised() == troubles | {"SsdserveNoWorker", "SsdserveRestarting"})
        watched.rig.process.terminate()
        wait_until(lambda: "SsdserveDown" in raised())
