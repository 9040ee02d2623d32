"""The shipped dashboard and alerts, on a real Prometheus that scrapes a real daemon."""

import contextlib
import http.client
import json
import math
import re
import sys
import urllib.parse
from pathlib import Path

from service.traffic import FOUR, close_seven_of_nine_streams, time_out
from support import DEADLINE, ROOT, wait_until
from support.process import Server, reserve_port

MODELS = ["slow", "repeat", "counter"]
DASHBOARD = json.loads((ROOT / "config/dashboard.json").read_text())
# What Grafana puts in for them at first.
VARIABLES = {"$instance": ".*", "$model": ".*", "$__rate_interval": "5m"}


class Prometheus(Server):
    def __init__(self, address, target):
        super().__init__("prometheus")
        self._address = address
        self._config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "scrape_configs": [
                {"job_name": "tensorlease", "static_configs": [{"targets": [target]}]}
            ],
            "rule_files": [str(ROOT / "config/alerts.yaml")],
        }

    def start(self):
        (self.directory / "config.yaml").write_text(json.dumps(self._config))
        command = [
            Path(sys.executable).with_name("prometheus"),
            f"--config.file={self.directory}/config.yaml",
            f"--storage.tsdb.path={self.directory}/data",
            f"--web.listen-address={self._address}",
        ]
        self._spawn(command, {})
        self._wait_for_start(lambda: "Server is ready" in self.log())
        return self

    def query(self, expression):
        """The labels of each result that is a number."""
        for variable, value in VARIABLES.items():
            expression = expression.replace(variable, value)
        connection = http.client.HTTPConnection(self._address, timeout=DEADLINE)
        with contextlib.closing(connection):
            connection.request("GET", f"/api/v1/query?query={urllib.parse.quote(expression)}")
            answer = json.load(connection.getresponse())
        assert answer["status"] == "success", (expression, answer)
        results = answer["data"]["result"]
        return [row["metric"] for row in results if math.isfinite(float(row["value"][1]))]

    def wait_for_data(self, expression, labels=()):
        """After a scrape that timed out, there is none for a moment."""
        wanted = set(labels)
        wait_until(lambda: any(wanted <= row.keys() for row in self.query(expression)), expression)

    def alerts(self):
        """Those whose condition holds. promtool's test lets their minutes pass."""
        return {(alert["alertname"], alert.get("model")) for alert in self.query("ALERTS")}


def test_the_dashboard_has_data_and_the_right_alerts_are_raised(
    make_daemon, connect, address, gate
):
    models = {"counter": {"stuck_after": "100ms"}}
    daemon = make_daemon(
        config={"metrics": {"address": address}, "stuck_after": 0, "models": models}
    )
    client = connect(daemon)
    with (
        reserve_port() as port,
        Prometheus(f"127.0.0.1:{port.getsockname()[1]}", address) as prometheus,
    ):
        client.infer("slow", FOUR)
        list(client.stream("repeat", {"COUNT": [1]}))
        prometheus.wait_for_data('tensorlease_requests_total{model="repeat"}')

        close_seven_of_nine_streams(client, daemon.triton)
        time_out(client, gate, 3)
        client.start_infer("counter", {"INPUT0": [1]}, parameters=gate.parameters)
        expected = {("TensorleaseModelTimingOut", "slow"), ("TensorleaseModelStuck", "counter")}
        wait_until(lambda: prometheus.alerts() >= expected, "the alerts")
        assert not [name for name, model in prometheus.alerts() - expected if model]

        targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
        assert len(targets) >= len(DASHBOARD["panels"]) > 10
        for target in targets:
            legend = re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
            prometheus.wait_for_data(target["expr"], legend)
        for variable in DASHBOARD["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            prometheus.wait_for_data(series, [label])
