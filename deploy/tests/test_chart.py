"""What the chart renders, and that its pod's arguments start a server."""

import json
import re

import pytest
import yaml

from chart import CHART, EVERY_FEATURE, OPEN, Pod, project_secret, render
from programs import ROOT, CommandError, eventually, http_get, run, serve
from site_files import PRODUCT, client_environment, write_site

CPU = ["--set", "backend=cpu"]


@pytest.mark.parametrize("values", [OPEN, EVERY_FEATURE], ids=["open", "every_feature"])
def test_passes_helm_lint(values):
    run("helm", "lint", "--strict", CHART, *values)


def test_has_the_projects_version():
    version = re.search(r"project\(gemmd VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("auth.allowUnauthenticated=false", "set auth.tokensSecret"),
        ("auth.tokensSecret=tokens", "contradicts"),
        ("auth.allowUnauthenticated=false,tls.clientCaSecret=ca", "needs tls.secret"),
        ("auth.operators={search}", "auth.operators needs"),
        ("weights.path=model", "needs weights.volume"),
        ("weights.path=../etc,weights.volume.emptyDir.medium=Memory", "/weights/path"),
        ("alerts.enabled=true", "needs serviceMonitor.enabled"),
        ("autoscaling.minReplicas=5", "above autoscaling.maxReplicas"),
        ("replica=2", "'replica' not allowed"),
        ("tls.secretName=tls", "'secretName' not allowed"),
        ("replicas=-1", "/replicas"),
        ("backend=auto", "/backend"),
        ("shutdown.drainSeconds=20s", "/shutdown/drainSeconds"),
        ("extraArgs={lanes=8}", "/extraArgs/0"),
    ],
)
def test_refuses_bad_values(settings, complaint):
    with pytest.raises(CommandError, match=complaint):
        render(*OPEN, "--set", settings)


@pytest.mark.parametrize(
    ("settings", "limits"),
    [
        ("backend=cuda", {"memory": "8Gi", "nvidia.com/gpu": 1}),
        ("gpuResource=nvidia.com/mig-3g.40gb", {"memory": "8Gi", "nvidia.com/mig-3g.40gb": 1}),
        ("resources=null", {"nvidia.com/gpu": 1}),
        ("backend=cpu", {"memory": "8Gi"}),
    ],
)
def test_a_pod_takes_one_gpu(settings, limits):
    assert Pod(render(*OPEN, "--set", settings)).container["resources"]["limits"] == limits


@pytest.mark.parametrize(
    ("setting", "source"),
    [
        ("persistentVolumeClaim.claimName=w", {"claimName": "w", "readOnly": True}),
        ("csi.readOnly=false", {"readOnly": True}),
        ("hostPath.path=/w", {"path": "/w"}),  # It has no such field, and ignores fsGroup.
    ],
)
def test_the_kubelet_cannot_change_who_owns_the_weights(setting, source):
    volumes = Pod(render(*OPEN, "--set", f"weights.volume.{setting}")).spec["volumes"]
    assert {"name": "weights", setting.partition(".")[0]: source} in volumes


def test_a_pod_has_time_to_drain():
    pod = Pod(render(*OPEN, "--set", "shutdown.delaySeconds=7,shutdown.drainSeconds=120"))
    assert "--drain_timeout=120s" in pod.container["args"]
    assert pod.container["lifecycle"]["preStop"]["sleep"]["seconds"] == 7
    assert pod.spec["terminationGracePeriodSeconds"] > 127


def test_an_ipv6_pod_advertises_its_address_in_brackets():
    pod = Pod(render(*OPEN, "--set", "ipFamily=IPv6"))
    assert "--advertise_address=[::1]:50051" in pod.arguments("::1")


def test_an_empty_list_of_peers_admits_nobody():
    objects = render(*OPEN, "--set-json", "networkPolicy.monitoring=[]")
    assert objects["NetworkPolicy/gemmd"]["spec"]["ingress"] == [
        {"ports": [{"port": Pod(objects).port("grpc")}], "from": [{"podSelector": {}}]}
    ]


def test_the_autoscaler_alone_sets_the_replicas():
    assert render(*OPEN, "--set", "replicas=3")["Deployment/gemmd"]["spec"]["replicas"] == 3
    assert "replicas" not in render(*EVERY_FEATURE)["Deployment/gemmd"]["spec"]


def test_alerts_watch_the_job_of_their_own_release(tmp_path):
    objects = render(*EVERY_FEATURE, release="blue")
    [endpoint] = objects["ServiceMonitor/blue-gemmd"]["spec"]["endpoints"]
    [relabeling] = endpoint["relabelings"]
    assert relabeling["replacement"] == "inference/blue-gemmd"
    rules = objects["PrometheusRule/blue-gemmd"]["spec"]
    for rule in rules["groups"][0]["rules"]:
        selectors = re.findall(r"\b(?:up|gemmd_\w+)\b(\{[^,}]*)?", rule["expr"])
        assert set(selectors) == {'{job="inference/blue-gemmd"'}, rule["alert"]
    (tmp_path / "rules.yaml").write_text(yaml.dump(rules))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_the_dashboard_arrives_unchanged():
    [text] = render(*EVERY_FEATURE)["ConfigMap/gemmd-dashboard"]["data"].values()
    assert json.loads(text) == json.loads((CHART / "files/dashboard.json").read_text())


def test_the_default_arguments_start_a_server():
    with serve(*Pod(render(*OPEN, *CPU)).arguments("127.0.0.1")) as server:
        assert server.gemmctl("info")["backend"] == "cpu"


@pytest.fixture
def server(site, tmp_path):
    """Runs the pod with every feature, its volumes under tmp_path."""
    pod = Pod(render(*EVERY_FEATURE, *CPU))
    pod.mount(site, tmp_path)
    with serve(*(a.replace("=/", f"={tmp_path}/") for a in pod.arguments("127.0.0.1"))) as server:
        yield server


def test_probes_need_no_credentials(server):
    pod = Pod(render(*EVERY_FEATURE))
    for port, path in pod.probes():
        assert port == pod.port("metrics")
        http_get(server.metrics, path)


def test_serves_its_weights_only_to_known_clients(server, site):
    client = client_environment(site / "client")
    product = server.gemmctl("matmul", site / "client/x.safetensors", "@w", env=client)
    assert product["values"] == PRODUCT
    with pytest.raises(CommandError, match="UNAUTHENTICATED"):
        server.gemmctl("info", env=client | {"GEMMD_TOKEN": "a-token-that-nobody-has"})
    no_certificate = client | {"GEMMD_TLS_CERT": "", "GEMMD_TLS_KEY": ""}
    with pytest.raises(CommandError, match="UNAVAILABLE"):
        server.gemmctl("info", env=no_certificate)


def test_follows_its_secrets_without_a_restart(server, tmp_path):
    new = tmp_path / "new"
    write_site(new)
    token = "the-token-that-came-later"
    (new / "gemmd-tokens/tokens").write_text(f"search {token}\n")
    for name in ("tls", "client-ca", "tokens"):
        project_secret(new / f"gemmd-{name}", tmp_path / "etc/gemmd" / name)
    client = client_environment(new / "client") | {"GEMMD_TOKEN": token}
    eventually(lambda: server.gemmctl("info", env=client))
