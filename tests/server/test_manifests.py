"""What can be checked of deploy/kubernetes.yaml and its image without a cluster."""

import re
from pathlib import Path

import kubernetes_validate
import yaml

from served import HOST, PROGRAM, SMALL, Server, eventually, publish, request_of

DEPLOY = Path(__file__).parents[2] / "deploy"
OBJECTS = {
    (document["kind"], document["metadata"]["name"]): document
    for document in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
}
REPLICAS = OBJECTS["StatefulSet", "reckv"]["spec"]
PROXIES = OBJECTS["Deployment", "reckv-proxy"]["spec"]
POD = REPLICAS["template"]["spec"]
(SERVER,) = POD["containers"]
(PROXY,) = PROXIES["template"]["spec"]["containers"]
((CONFIG_NAME, CONFIG_TEXT),) = OBJECTS["ConfigMap", "reckv"]["data"].items()
CONFIG = yaml.safe_load(CONFIG_TEXT)
MOUNTS = {mount["name"]: mount for mount in SERVER["volumeMounts"]}


def ports_of(container):
    return {port["name"]: port["containerPort"] for port in container["ports"]}


def gib(quantity):
    return int(quantity.removesuffix("Gi"))


def test_each_object_fits_its_schema():
    for document in OBJECTS.values():
        kubernetes_validate.validate(document, "1.32", strict=True)


def test_selectors_and_ports_lead_to_their_pods():
    headless = OBJECTS["Service", REPLICAS["serviceName"]]["spec"]
    assert headless["clusterIP"] == "None" and headless["publishNotReadyAddresses"]
    for name, workload in ("reckv", REPLICAS), ("reckv-proxy", PROXIES):
        assert OBJECTS["PodDisruptionBudget", name]["spec"]["selector"] == workload["selector"]
    assert ports_of(SERVER) == {"http": CONFIG["http_port"], "grpc": CONFIG["grpc_port"]}
    for service, workload, container, metrics in [
        (headless, REPLICAS, SERVER, "http"),
        (OBJECTS["Service", "reckv"]["spec"], PROXIES, PROXY, "metrics"),
    ]:
        pod, ports = workload["template"]["metadata"], ports_of(container)
        assert service["selector"] == workload["selector"]["matchLabels"] == pod["labels"]
        assert all(port["port"] == ports[port["targetPort"]] for port in service["ports"])
        assert pod["annotations"]["prometheus.io/port"] == str(ports[metrics])


def test_the_proxy_is_told_of_every_replica():
    config = (DEPLOY / "haproxy.cfg").read_text()
    env = {variable["name"]: variable.get("value") for variable in PROXY["env"]}
    assert {name: env[name] for name in re.findall(r"\$\{(REPLICA_\d+)", config)} == {
        f"REPLICA_{n}": f"reckv-{n}" for n in range(REPLICAS["replicas"])
    }
    for pod in (f"reckv-{n}" for n in range(REPLICAS["replicas"])):
        service = OBJECTS["Service", pod]["spec"]
        assert service["selector"] == {"statefulset.kubernetes.io/pod-name": pod}
        assert {port["name"]: port["port"] for port in service["ports"]} == ports_of(SERVER)
    for variable, container in [("PROXY", PROXY), ("REPLICA_", SERVER)]:
        ports = re.findall(rf"\$\{{{variable}.*?\}}:(\d+)", config)
        assert set(map(int, ports)) == set(ports_of(container).values())
    assert PROXY["command"][-1] == PROXY["volumeMounts"][0]["mountPath"] + "/haproxy.cfg"


def test_the_image_has_what_the_pod_asks_for():
    recipe = (DEPLOY / "Containerfile").read_text()
    user = POD["securityContext"]
    assert f"\nUSER {user['runAsUser']}:{user['runAsGroup']}\n" in recipe
    assert "\nEXPOSE {http} {grpc}\n".format(**ports_of(SERVER)) in recipe
    launcher, *flags, program = SERVER["command"]
    (capability,) = map(str.lower, SERVER["securityContext"]["capabilities"]["add"])
    assert f"setcap cap_{capability}=p /usr/local/bin/{launcher} " in recipe
    assert flags == [f"--inh-caps=+{capability}", f"--ambient-caps=+{capability}"]
    assert f'ENTRYPOINT ["{program}"]' in recipe


def test_the_pod_has_room_and_time_for_its_tiers():
    tiers_gb = CONFIG["gpu_cache_gb"] + CONFIG["cpu_cache_gb"]
    assert tiers_gb + CONFIG["call_memory_mb"] / 1024 < gib(SERVER["resources"]["limits"]["memory"])
    assert CONFIG["drain_s"] + tiers_gb * 1024 / 100 < POD["terminationGracePeriodSeconds"]
    (claim,) = REPLICAS["volumeClaimTemplates"]
    assert CONFIG["ssd_cache_gb"] < gib(claim["spec"]["resources"]["requests"]["storage"])
    assert Path(CONFIG["ssd_cache_dir"]).is_relative_to(
        MOUNTS[claim["metadata"]["name"]]["mountPath"]
    )
    assert not any("subPath" in mount for mount in MOUNTS.values())


def test_the_server_runs_with_the_pods_config_and_answers_its_probes(start, tmp_path):
    """It starts with no model and an empty volume of its own, as in a new cluster."""
    folders = {name: tmp_path / mount["mountPath"][1:] for name, mount in MOUNTS.items()}
    for folder in folders.values():
        folder.mkdir(parents=True)
    (folders["config"] / CONFIG_NAME).write_text(CONFIG_TEXT.replace(": /", f": {tmp_path}/"))
    (folders["models"] / Path(CONFIG["forget_file"]).name).write_text("8\n")
    arguments = [re.sub("^/", f"{tmp_path}/", word) for word in SERVER["args"]]
    local = [f"--host={HOST}", "--http-port=0", "--grpc-port=0", "--ssd-cache-gb=0.01"]
    server = start(command=[PROGRAM, *arguments, *SMALL, *local, "--drain-s=0"])
    server.ports = {"http": int(server.await_log(r"waiting for a model.* port (\d+)")[1])}

    def passing():
        probes = {
            kind: SERVER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")
        }
        assert all(probe["port"] == "http" for probe in probes.values())
        return {
            kind for kind, probe in probes.items() if Server.fetch(server, probe["path"])[0] == 200
        }

    assert passing() == {"startup", "liveness"}
    publish(folders["models"] / "ranker" / "1")
    eventually("was ready", lambda: "readiness" in passing())
    assert "error" not in Server.client(server, "http").call("rank", request_of(7))
    metrics = REPLICAS["template"]["metadata"]["annotations"]["prometheus.io/path"]
    assert b"reckv_serve_forget_listed_users 1\n" in Server.fetch(server, metrics)[1]
    assert any(folders["cache"].iterdir())
