"""The rendered JobSet, before a real API server.

No package ships JobSet's definition. With CRISP_TEST_JOBSET_CRD set to that file, the server is
given the whole manifest too.
"""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import gke
import pytest
from kubeflow_trainer_api.models import JobsetV1alpha2JobSetSpec
from launch_kit import AWKWARD, wait_for
from real_hosts import free_port

pytestmark = pytest.mark.cloud
TOOLS = Path.home() / ".cache/crisp-jax/cloud/bin"
CRD = os.environ.get("CRISP_TEST_JOBSET_CRD")


@pytest.fixture(scope="module")
def create(tmp_path_factory):
    """Gives the server an object, and returns its complaint."""
    folder, (store, peers, port) = tmp_path_factory.mktemp("k8s"), (free_port() for _ in range(3))
    key, etcd = folder / "key.pem", f"http://127.0.0.1:{store}"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens.csv").write_text("test,admin,1,system:masters\n")
    servers = (
        f"etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} --unsafe-no-fsync "
        f"--listen-peer-urls=http://127.0.0.1:{peers}",
        f"kube-apiserver --etcd-servers={etcd} --bind-address=127.0.0.1 --secure-port={port} "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=. "
        "--token-auth-file=tokens.csv --service-account-issuer=https://127.0.0.1 "
        "--service-account-key-file=key.pem --service-account-signing-key-file=key.pem",
    )

    def kubectl(*words, **options):
        login = f"--server=https://127.0.0.1:{port} --token=test --insecure-skip-tls-verify"
        command = [TOOLS / "kubectl", *login.split(), f"--cache-dir={folder}", *words]
        return subprocess.run(command, capture_output=True, text=True, **options)

    def create(manifest):
        strictly = "create", "--dry-run=server", "--validate=strict", "-f", "-"
        return kubectl(*strictly, input=json.dumps(manifest)).stderr

    with contextlib.ExitStack() as stack, open(folder / "log", "w") as log:
        for name, *flags in map(str.split, servers):
            server = subprocess.Popen([TOOLS / name, *flags], cwd=folder, stdout=log, stderr=log)
            stack.enter_context(server)
            stack.callback(server.kill)
        wait_for(lambda: kubectl("get", "namespace", "default").returncode == 0, 60)
        if CRD:
            kubectl("create", "-f", CRD, check=True)
            kubectl("wait", "--for=condition=Established", "crd", "--all", check=True)
        yield create


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {(*path, value)}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf for key, part in parts for leaf in leaves(part, (*path, key))}


@pytest.mark.parametrize(
    "options",
    [
        "--topology=v5e-4",
        "--topology=tpu7x-128 --slices=2 --placement-policy=p --spot --queue=q --env A=1",
    ],
)
def test_the_manifest_is_accepted_and_a_wrong_one_is_not(create, options):
    words = ["--name=first", "--image=crisp", "--bucket=gs://bucket", *options.split()]
    jobset = gke.render(gke.make_parser().parse_args([*words, "--", *AWKWARD]))
    known = JobsetV1alpha2JobSetSpec.from_dict(jobset["spec"]).to_dict()  # It drops other keys.
    assert leaves(jobset["spec"]) <= leaves(known)

    # JobSet's schema checks only the shape of the job, which the server checks for sense.
    template = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": jobset["metadata"]}
    manifests = [job | {"spec": template}, *[jobset] * bool(CRD)]
    assert [create(manifest) for manifest in manifests] == [""] * len(manifests)
    container = template["template"]["spec"]["containers"][0]
    assert "$$(id)" in container["args"][1]
    container["mistyped"] = 1
    assert all("mistyped" in create(manifest) for manifest in manifests)
