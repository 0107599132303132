"""The manifests against a real API server on loopback. It has no nodes, so no pod runs."""

import shutil
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from stagewatch.settings import Settings
from tests.deploy.commands import assert_known_variables, parse
from tests.deploy.dockerfile import DEPLOY, ROOT
from tests.support.waiting import free_port, wait_for

pytestmark = pytest.mark.kubernetes
TOKEN = "a-token-for-the-test-cluster"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    store, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
    (folder / "tokens.csv").write_text(f"{TOKEN},admin,1,system:masters\n")
    (folder / "kubeconfig").touch()
    subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key", "2048"], check=True)
    etcd = [
        "etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    ]
    api_server = [
        "kube-apiserver",
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        "--cert-dir=.",
        "--token-auth-file=tokens.csv",
        "--service-account-issuer=https://127.0.0.1",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--service-cluster-ip-range=10.96.0.0/24",
    ]
    access = [
        "--kubeconfig=kubeconfig",
        "--cache-dir=cache",
        f"--server=https://127.0.0.1:{port}",
        f"--token={TOKEN}",
        "--certificate-authority=apiserver.crt",
    ]

    def run(*words, objects=()):
        command, text = ["kubectl", *access, *words], yaml.safe_dump_all(objects)
        return subprocess.run(command, cwd=folder, input=text, capture_output=True, text=True)

    def ready():
        assert all(process.poll() is None for process in processes), (folder / "log").read_text()
        return run("get", "--raw", "/readyz").returncode == 0

    with ExitStack() as stack:
        log = stack.enter_context(open(folder / "log", "wb"))
        processes = []
        for command in (etcd, api_server):
            process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        wait_for(ready, "the API server", interval=1)
        yield run


@pytest.fixture(scope="module")
def objects():
    built = subprocess.check_output(["kustomize", "build", DEPLOY / "kubernetes"])
    return list(yaml.safe_load_all(built))


@pytest.fixture(scope="module")
def dry_run(kubectl, objects):
    # A dry run stores nothing, so what the other objects need must really exist.
    namespaces = [item for item in objects if item["kind"] == "Namespace"]
    assert kubectl("apply", "--filename=-", objects=namespaces).returncode == 0
    assert kubectl("create", "serviceaccount", "default", "--namespace=stagewatch").returncode == 0
    strict = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    return lambda items: kubectl("apply", *strict, "--filename=-", objects=items)


def pod_of(objects, kind):
    """The pod that the workload's controller would make."""
    (owner,) = (item for item in objects if item["kind"] == kind)
    spec = owner["spec"]["template"]["spec"]
    claims = [claim["metadata"]["name"] for claim in owner["spec"].get("volumeClaimTemplates", ())]
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
    spec = spec | {"volumes": spec["volumes"] + volumes}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": owner["metadata"], "spec": spec}


def test_the_api_server_accepts_every_object(dry_run, objects):
    result = dry_run(objects)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("(server dry run)") == len(objects)


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_the_pods_would_be_admitted(dry_run, objects, kind):
    pod = pod_of(objects, kind)
    result = dry_run([pod])
    assert result.returncode == 0, result.stderr
    assert pod["spec"]["securityContext"]["runAsNonRoot"]
    assert_known_variables(item["name"] for item in pod["spec"]["containers"][0]["env"])


def test_the_dry_run_is_strict(dry_run, objects):
    pod = pod_of(objects, "Deployment")
    pod["spec"]["terminationGracePeriod"] = 5
    assert 'unknown field "spec.terminationGracePeriod"' in dry_run([pod]).stderr


def test_a_worker_has_time_to_save_and_a_shared_place_for_it(objects):
    spec = pod_of(objects, "StatefulSet")["spec"]
    (container,) = spec["containers"]
    assert spec["terminationGracePeriodSeconds"] >= Settings().worker_grace
    mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
    assert mounts[str(parse(container["args"])["checkpoint_dir"]).rpartition("/")[0]] == "shared"


def test_the_overlay_in_the_docs_is_accepted(dry_run, tmp_path):
    manual = (ROOT / "docs" / "deployment.md").read_text()
    shutil.copytree(DEPLOY / "kubernetes", tmp_path / "kubernetes")
    (tmp_path / "mine").mkdir()
    overlay = manual.partition("# deploy/mine/kustomization.yaml")[2].partition("```")[0]
    (tmp_path / "mine" / "kustomization.yaml").write_text(overlay)
    built = subprocess.check_output(["kustomize", "build", tmp_path / "mine"], text=True)
    assert built.count("image: registry.example.com/") == 2
    assert dry_run(list(yaml.safe_load_all(built))).returncode == 0
