import re
import subprocess

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.dockerfile import DEPLOY
from tests.support.cluster import Cluster

FILE = DEPLOY / "prometheus" / "alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(FILE.read_text())["groups"][0]["rules"]}
RUN = '{run="r1",name="gpt"}'
MINUTES = 150

# Series: (its values, a minute apart, when all is well; when not; the alert that this raises)
SERIES = {
    'up{job="stagewatch"}': ("1x150", "1x140 0x9", "StagewatchDown"),
    'stagewatch_request_seconds_count{status="503"}': (
        "4x150",
        "0+1x150",
        "StagewatchServerErrors",
    ),
    f"stagewatch_run_stalled{RUN}": ("0x147 1x2", "0x140 1x9", "StagewatchRunStalled"),
    f"stagewatch_run_attempt{RUN}": ("7x140 8x9", "1x140 2+1x9", "StagewatchRunRestarting"),
    f"stagewatch_run_tokens_per_second{RUN}": ("9x110 8x39", "9x110 5x39", "StagewatchRunSlower"),
    'stagewatch_runs{state="failed"}': ("2x150", "2x145 3x4", "StagewatchRunFailed"),
    'stagewatch_workers{state="offline"}': ("1x150", "1x140 2x9", "StagewatchWorkerLost"),
    "stagewatch_quarantined_hosts": ("0x150", "1x150", "StagewatchHostQuarantined"),
    'stagewatch_runs{state="queued"}': ("1x150", None, None),
    'stagewatch_slots{state="busy"}': ("8x150", "0x150", "StagewatchQueueStuck"),
    "stagewatch_webhook_messages_pending": ("0x148 1x1", "1x150", "StagewatchWebhooksStuck"),
}


def scenario(troubled, alert):
    """One series goes wrong, and exactly one alert must fire."""
    inputs = [
        {"series": name, "values": bad if name == troubled else good}
        for name, (good, bad, _) in SERIES.items()
    ]
    firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    check = {"expr": query, "eval_time": f"{MINUTES}m", "exp_samples": firing}
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}


@pytest.mark.kubernetes
def test_each_alert_fires_for_its_own_trouble_and_none_when_all_is_well(tmp_path):
    troubles = {name: alert for name, (_, _, alert) in SERIES.items() if alert}
    assert set(troubles.values()) == set(RULES)
    tests = [scenario(None, None), *(scenario(*trouble) for trouble in troubles.items())]
    (tmp_path / "tests.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(FILE)], "tests": tests})
    )
    subprocess.run(["promtool", "check", "rules", FILE], check=True)
    subprocess.run(["promtool", "test", "rules", tmp_path / "tests.yaml"], check=True)


def test_the_rules_use_only_what_a_server_exports_to_a_viewer(tmp_path):
    with Cluster(tmp_path) as cluster:
        viewer = cluster.client.request("POST", "/v1/tokens", {"name": "scraper", "role": "viewer"})
        headers = {"Authorization": f"Bearer {viewer['token']}"}
        text = httpx.get(f"{cluster.url}/metrics", headers=headers).raise_for_status().text
    families = list(text_string_to_metric_families(text))
    samples = [sample for family in families for sample in family.samples]
    expressions = " ".join(rule["expr"] for rule in RULES.values())
    assert set(re.findall(r"stagewatch_\w+", expressions)) <= {
        item.name for item in (*families, *samples)
    }
    for name, label, operator, value in re.findall(
        r'(stagewatch_\w+){(\w+)(=~?)"(.*?)"', expressions
    ):
        values = {sample.labels[label] for sample in samples if sample.name == name}
        assert value in values if operator == "=" else values
