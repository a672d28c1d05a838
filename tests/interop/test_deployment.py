"""The chart, the image, a load balancer, installation and the workflows."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import requests
import yaml
from conftest import BINARY, BROKERS, KAFKA_DIR, ROOT, eventually, free_port, new_topic, read, run

CHART = ROOT / "helm/keyway"
PRODUCTION = ["-f", CHART / "values-production.yaml", "--set", "ingress.enabled=true,ingress.host=keyway.example"]
BUILD = os.environ | {"CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target"))}
# The image compiles Keyway again, which takes minutes if it is optimised.
UNOPTIMISED = "profile.release.package.keyway.opt-level = 0"
PLATFORM = f"""
fullnameOverride: gateway
commonLabels: {{team: platform}}
image: {{digest: "sha256:{"0" * 64}"}}
existingConfigMap: own-file
podSecurityContext: {{runAsUser: null, runAsGroup: null, fsGroup: 1000}}
serviceAccount: {{create: true, annotations: {{eks.amazonaws.com/role-arn: a-role}}}}
envFrom: [{{secretRef: {{name: own-variables}}}}]
extraVolumes: [{{name: extra, emptyDir: {{}}}}]
extraVolumeMounts: [{{name: extra, mountPath: /extra}}]
topologySpreadConstraints:
  - {{topologyKey: rack, maxSkew: 2, whenUnsatisfiable: DoNotSchedule,
     labelSelector: {{matchLabels: {{team: platform}}}}}}
autoscaling: {{behavior: {{scaleDown: {{stabilizationWindowSeconds: 900}}}}}}
service: {{type: LoadBalancer, loadBalancerSourceRanges: [192.0.2.0/24]}}
"""


def custom_resource(kind):
    """Stands in for the Prometheus operator's definition, so the object's own fields are not checked."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema}
    names, group = {"kind": kind, "plural": f"{kind.lower()}s"}, "monitoring.coreos.com"
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{group}"},
        "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [version]},
    }


def test_chart_on_a_real_api_server(spawn, tmp_path):
    etcd, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    run("openssl", "genrsa", "-out", tmp_path / "key", 2048)
    (tmp_path / "tokens").write_text("test-token,admin,1,system:masters\n")
    urls = ["--listen-client-urls", etcd, "--advertise-client-urls", etcd, "--listen-peer-urls", peers]
    spawn("etcd", *urls, cwd=tmp_path)
    flags = f"""--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
        --endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens --authorization-mode=RBAC
        --service-account-issuer=https://localhost --service-account-key-file=key --service-account-signing-key-file=key
        --service-cluster-ip-range=10.0.0.0/24 --disable-admission-plugins=ServiceAccount"""
    spawn("kube-apiserver", *flags.split(), cwd=tmp_path)
    kubectl = ["kubectl", f"--server=https://127.0.0.1:{port}", "--token=test-token", "--kubeconfig=/dev/null"]
    kubectl += [f"--certificate-authority={tmp_path}/certs/apiserver.crt", f"--cache-dir={tmp_path}/cache"]
    eventually(lambda: subprocess.run([*kubectl, "get", "--raw", "/readyz"], capture_output=True).returncode == 0)
    definitions = [custom_resource(kind) for kind in ["ServiceMonitor", "PrometheusRule"]]
    run(*kubectl, "apply", "-f", "-", input=yaml.safe_dump_all(definitions))
    run(*kubectl, "wait", "--for=condition=established", "crd", "--all")
    run(*kubectl, "create", "namespace", "t")
    run(
        *kubectl,
        "label",
        "namespace",
        "t",
        *(f"pod-security.kubernetes.io/{m}=restricted" for m in ["enforce", "warn"]),
    )
    (tmp_path / "platform.yaml").write_text(PLATFORM)
    for values in [[], PRODUCTION, [*PRODUCTION, "-f", tmp_path / "platform.yaml"]]:
        run("helm", "lint", "--strict", CHART, *values)
        rendered = run("helm", "template", "r", CHART, *values)
        print(run(*kubectl, "apply", "-n", "t", "--dry-run=server", "--warnings-as-errors", "-f", "-", input=rendered))
    assert subprocess.run(["helm", "template", CHART, "--set", "replicaz=1"], capture_output=True).returncode != 0


def as_in_the_pod(objects, secrets, folder):
    """A command prefix that gives the container's mounts and environment, in a mount namespace of its own."""
    named = {(item["kind"], item["metadata"]["name"]): item for item in objects}
    pod = named["Deployment", "r-keyway"]["spec"]["template"]["spec"]
    container, volumes = pod["containers"][0], {volume["name"]: volume for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        volume, target = volumes[mount["name"]], folder / Path(mount["mountPath"]).relative_to("/etc")
        if "configMap" in volume:
            files = named["ConfigMap", volume["configMap"]["name"]]["data"]
        elif (name := volume["secret"]["secretName"]) in secrets:
            files = secrets[name]
        else:
            files = {key: base64.b64decode(value).decode() for key, value in named["Secret", name]["data"].items()}
        target.mkdir(parents=True)
        for name, content in files.items():
            (target / name).write_text(content)
    enter = ["unshare", "--mount", "--map-root-user", "sh", "-c", 'mount --bind -o ro "$0" /etc && exec "$@"', folder]
    return container, [*enter, "env", "POD_IP=127.0.0.1", BINARY]


@pytest.mark.parametrize("is_production", [False, True])
def test_chart_serves_an_event_as_rendered(spawn, tmp_path, is_production):
    topic, certificate = new_topic(name="orders" if is_production else "events"), KAFKA_DIR / "cert.pem"
    new_topic(name="ledger")
    broker = f"127.0.0.1:{int(BROKERS.rsplit(':')[-1]) + (30 if is_production else 0)}"
    values = [*(PRODUCTION if is_production else []), "--set", f"config.kafka.brokers={{{broker}}}"]
    objects = list(filter(None, yaml.safe_load_all(run("helm", "template", "r", CHART, *values))))
    secrets = {
        "keyway-callers": {"shop": "shop-token", "operator": "operator-token"},
        "keyway-kafka": {"ca.crt": certificate.read_text(), "password": "test-secret"},
        "keyway-tls": {"tls.crt": certificate.read_text(), "tls.key": (KAFKA_DIR / "key.pem").read_text()},
    }
    container, keyway = as_in_the_pod(objects, secrets, tmp_path / "etc")
    run(*keyway, "check", "--offline", *container["args"][1:])
    run(*keyway, *next(item for item in objects if item["kind"] == "Pod")["spec"]["containers"][0]["args"])
    # A pod listens on all addresses; here, that one thing is changed to loopback.
    file = tmp_path / "etc/keyway/keyway.yaml"
    file.write_text(file.read_text().replace("0.0.0.0", "127.0.0.1"))
    spawn(*keyway, *container["args"])
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    for probe in (container[name]["httpGet"] for name in ["livenessProbe", "readinessProbe"]):
        eventually(lambda probe=probe: requests.get(f"http://127.0.0.1:{ports[probe['port']]}{probe['path']}").ok)
    token = "shop-token" if is_production else (tmp_path / "etc/keyway-own/token").read_text()
    url = f"{'https' if is_production else 'http'}://127.0.0.1:{ports['events']}/v1/topics/{topic}/events?key=order-1"
    answer = requests.post(url, json={"order_id": "order-1"}, auth=("any", token), verify=certificate)
    assert (answer.status_code, answer.json()["results"][0]["partition"]) == (200, 10)


def test_rolling_restart_behind_haproxy(gateway, spawn, tmp_path):
    topic, port = new_topic(), free_port()
    replicas = [gateway({topic: {"partitions": 12}}, shutdown_delay="2s") for _ in range(3)]
    servers = [f"server s{n} {r.address} check port {r.admin.rsplit(':')[-1]}" for n, r in enumerate(replicas)]
    (tmp_path / "haproxy.cfg").write_text(
        f"""listen keyway\nmode http\nbind 127.0.0.1:{port}\nretries 0\noption httpchk GET /readyz
        timeout connect 2s\ntimeout client 30s\ntimeout server 30s\ndefault-server inter 250ms fall 2 rise 1
        {chr(10).join(servers)}\n"""
    )
    spawn("haproxy", "-db", "-f", tmp_path / "haproxy.cfg")
    eventually(lambda: requests.get(f"http://127.0.0.1:{port}/v1/topics").ok)
    options = f"--url http://127.0.0.1:{port} --brokers {BROKERS} --topic {topic} --events 5000000 --batch 10 --json"
    verify = subprocess.Popen([BINARY, "verify", *options.split()], stdout=subprocess.PIPE)
    try:
        for replica in replicas:
            time.sleep(2)
            replica.process.terminate()
            assert replica.process.wait(30) == 0
            replica.start()
        time.sleep(2)
    finally:
        verify.send_signal(signal.SIGINT)
    verdict = json.loads(verify.communicate()[0])
    print(verdict)
    assert verdict["passed"] and verdict["failed_requests"] == 0 and all(verdict["written_by_second"][1:-1])


def test_image_built_by_buildah_answers(spawn, tmp_path):
    """The builder borrows this machine's toolchain and compiled dependencies; the runtime has only its libraries."""
    buildah = ["buildah", "--root", tmp_path / "store", "--runroot", tmp_path / "run"]

    def base(name, fill):
        container = run(*buildah, "from", "scratch").strip()
        fill(Path(run(*buildah, "mount", container).strip()))
        run(*buildah, "config", "--env", f"PATH={os.environ['PATH']}", "--env", f"HOME={Path.home()}", container)
        run(*buildah, "commit", "--rm", "--disable-compression", container, f"localhost/{name}")

    def builder(root):
        for name in ["bin", "lib", "lib64"]:
            (root / name).symlink_to(f"usr/{name}")
        for name in ["tmp", "build", ".cargo"]:
            (root / name).mkdir()
        (root / ".cargo/config.toml").write_text(UNOPTIMISED)

    def runtime(root):
        for library in re.findall(r"(/\S+) \(", run("ldd", BINARY)):
            (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, root / library[1:])

    base("builder", builder)
    base("runtime", runtime)
    compiled = Path(BUILD["CARGO_TARGET_DIR"]) / "release"
    (tmp_path / "compiled").mkdir()
    run("cp", "-a", *(compiled / name for name in [".fingerprint", "build", "deps"]), tmp_path / "compiled")
    borrowed = ["/usr", "/etc/alternatives", Path.home() / ".cargo", Path.home() / ".rustup"]
    mounts = [f"--volume={path}:{path}" for path in borrowed]
    mounts += [f"--volume={path}:/build/target/release/{path.name}" for path in (tmp_path / "compiled").iterdir()]
    bases = ["--build-arg", "BUILDER=localhost/builder", "--build-arg", "RUNTIME=localhost/runtime"]
    run(*buildah, "bud", "--isolation", "chroot", "--pull-never", *bases, *mounts, "-t", "localhost/keyway", ROOT)
    image = json.loads(run(*buildah, "inspect", "localhost/keyway"))["OCIv1"]["config"]
    assert image["User"] == "65532:65532"

    topic, port, settings = new_topic(1), free_port(), tmp_path / "settings"
    settings.mkdir()
    (settings / "keyway.yaml").write_text(f"""{{listen: "127.0.0.1:{port}", admin_listen: "127.0.0.1:0",
        kafka: {{brokers: [{BROKERS}]}}, topics: {{{topic}: {{partitions: 1}}}}}}""")
    # Nothing in the image belongs to its user, so to the gateway the root is read-only.
    options = ["--isolation", "chroot", f"--volume={settings}:/etc/keyway:ro", run(*buildah, "from", "keyway").strip()]
    container = spawn(*buildah, "run", *options, "--", *image["Entrypoint"], *image["Cmd"], start_new_session=True)
    try:
        eventually(lambda: requests.post(f"http://127.0.0.1:{port}/v1/topics/{topic}/events?key=k", data="x").ok)
    finally:
        os.killpg(container.pid, signal.SIGKILL)
    assert [record.value() for record in read(topic)] == [b"x"]
    print(run(*buildah, "images"))


def unpacked_package(folder):
    command = ["cargo", "package", "--locked", "--no-verify", "--target-dir", folder]
    packaged = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert packaged.returncode == 0 and "warning" not in packaged.stderr, packaged.stderr
    [crate] = folder.glob("package/keyway-*.crate")
    run("tar", "-xmf", crate, "-C", folder)
    return folder / crate.stem


@pytest.mark.parametrize("source", ["package", "git"])
def test_installed_binary_works_outside_the_checkout(spawn, tmp_path, source):
    origin = ["--git", ROOT.as_uri()] if source == "git" else ["--path", unpacked_package(tmp_path)]
    run("cargo", "install", "--locked", "--debug", "--root", tmp_path, *origin, env=BUILD, cwd=tmp_path)
    keyway, port = tmp_path / "bin/keyway", free_port()
    spawn(keyway, "dev", "--port", port, "--admin-port", 0, cwd=tmp_path)
    eventually(lambda: requests.post(f"http://127.0.0.1:{port}/v1/topics/audit/events", data="x").ok)
    assert requests.get(f"http://127.0.0.1:{port}/docs/swagger-ui-bundle.js").ok
    assert "--offline" in run(keyway, "completions", "bash")


def test_workflows_and_compose_file():
    run("actionlint", cwd=ROOT)
    run("docker-compose", "-f", ROOT / "examples/compose/compose.yaml", "config")


def test_chart_gives_each_release_a_fleet_topic():
    def fleet(*options):
        objects = yaml.safe_load_all(run("helm", "template", "shop", ROOT / "helm/keyway", "-n", "live", *options))
        settings = next(item["data"]["keyway.yaml"] for item in objects if item and item["kind"] == "ConfigMap")
        return yaml.safe_load(settings).get("fleet")

    assert fleet() == {"topic": "keyway.fleet.live.shop-keyway"}
    assert fleet("--set", "config.fleet=none") == "none"


def test_chart_keeps_the_order_of_patterns_that_it_is_given(tmp_path):
    values = "{patternOrder: ['t-pay-*'], config: {topics: {'t-*': {partitions: 1}, 't-pay-*': {partitions: 2}}}}"
    settings = render(tmp_path, values)["ConfigMap"]["data"]["keyway.yaml"]
    assert list(yaml.safe_load(settings)["topics"]) == ["t-pay-*", "t-*"]


def render(folder, values, *options):
    """The objects by their kind, the first of each."""
    (folder / "values.yaml").write_text(values)
    objects = yaml.safe_load_all(run("helm", "template", "r", CHART, *options, "-f", folder / "values.yaml"))
    return {item["kind"]: item for item in reversed(list(filter(None, objects)))}


def test_chart_takes_a_platform_teams_values(tmp_path):
    objects = render(tmp_path, PLATFORM, *PRODUCTION)
    assert all(item["metadata"]["labels"]["team"] == "platform" for item in objects.values())
    assert "keyway.yaml" not in objects["ConfigMap"]["data"]
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    assert pod["serviceAccountName"] == objects["ServiceAccount"]["metadata"]["name"] == "gateway"
    assert "runAsUser" not in pod["securityContext"] and pod["securityContext"]["runAsNonRoot"]
    for part in ["own-file", "own-variables", "keyway@sha256:", "/extra", "rack"]:
        assert part in json.dumps(pod)
    assert objects["HorizontalPodAutoscaler"]["spec"]["behavior"]["scaleDown"]
    assert objects["Service"]["spec"]["loadBalancerSourceRanges"] == ["192.0.2.0/24"]
    assert objects["NetworkPolicy"]["spec"]["ingress"][0] == {"ports": [{"port": "events"}]}


def test_chart_drops_the_example_topics(tmp_path):
    objects = render(tmp_path, "config: {topics: {orders: null, ledger: null, own: {partitions: 1}}}", *PRODUCTION)
    assert list(yaml.safe_load(objects["ConfigMap"]["data"]["keyway.yaml"])["topics"]) == ["own"]


@pytest.mark.parametrize(
    "test", ["equals: 9007199254740993", "prefix: 007", "in: [a, no]", "range: {max: 9007199254740993}"]
)
def test_chart_refuses_operands_that_helm_may_have_changed(tmp_path, test):
    values = (
        "config: {topics: {t: {partitions: 2, routing: {policy: rules, rules: [{when: {key: {TEST}}, partition: 1}]}}}}"
    )
    for options in [[], ["--is-upgrade"]]:
        with pytest.raises(AssertionError, match=r"Put these in quotes.*\s+config.topics.t.routing.rules.0.when.key"):
            render(tmp_path, values.replace("TEST", test), *options)
    quoted = render(tmp_path, values.replace("TEST", 'in: ["9007199254740993", "007", "no"], range: {min: 5}'))
    assert all(text in quoted["ConfigMap"]["data"]["keyway.yaml"] for text in ['"9007199254740993"', '"007"', '"no"'])
