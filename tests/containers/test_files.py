"""The files of deploy/ fit their schemas, the program and each other."""

import re
import subprocess
import sys

import dockerfile
import kubernetes_validate
import pytest
import yaml

from containers.manifests import DEPLOY, by_name, image_instructions, kustomized
from support import ROOT, daemon_binary

COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())


def test_the_dockerfile_parses_and_copies_only_what_exists():
    instructions = dockerfile.parse_file(str(DEPLOY / "Dockerfile"))
    assert {line.cmd.lower() for line in instructions} <= set(dockerfile.all_cmds())
    sources = {line.value[0] for line in instructions if line.cmd == "COPY" and not line.flags}
    assert sources > {"build/dist"}
    assert all((ROOT / source).exists() for source in sources - {"build/dist"})


def test_the_health_check_gives_triton_ten_minutes_to_load():
    instructions = dockerfile.parse_file(str(DEPLOY / "Dockerfile"))
    (check,) = (line for line in instructions if line.cmd == "HEALTHCHECK")
    assert "--start-period=10m" in check.flags


def test_the_compose_files_fit_the_compose_specification():
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema=vendor.compose-spec"]
    subprocess.run([*check, DEPLOY / "compose.yaml", DEPLOY / "compose.gpu.yaml"], check=True)


@pytest.mark.parametrize(("folder", "oldest"), [("base", "1.29"), ("gpu", "1.34")])
def test_the_manifests_fit_the_kubernetes_schemas(folder, oldest):
    for resource in kustomized(folder).values():
        kubernetes_validate.validate(resource, oldest, strict=True)


@pytest.mark.parametrize(
    "path", ["tensorlease.yaml", "compose-settings.yaml", "kubernetes/base/tensorlease.yaml"]
)
def test_the_daemon_takes_the_settings(path, tmp_path):
    key, file = tmp_path / "key", tmp_path / "settings.yaml"
    key.write_text("sesame\n")
    file.write_text(re.sub("/run/secrets/[^}]*", str(key), (DEPLOY / path).read_text()))
    check = [daemon_binary(), "check-config", file]
    settings = yaml.safe_load(subprocess.run(check, capture_output=True, check=True).stdout)
    assert settings["on_sigterm"] == "hand_over"
    assert COMPOSE["services"]["triton"]["user"].startswith(f"{settings['upstream']['user']}:")


def test_both_engines_run_one_triton_with_the_flag_that_it_needs():
    service = COMPOSE["services"]["triton"]
    pod = kustomized("base")["Deployment"]["spec"]["template"]["spec"]
    container = by_name(pod["initContainers"])["triton"]
    assert container["image"] == service["image"]
    assert "--allow-client-shm=true" in container["args"]
    assert "--allow-client-shm=true" in service["command"][-1].split()


def test_clients_have_the_group_of_the_image():
    group = image_instructions()["USER"][0].split(":")[1]
    assert COMPOSE["services"]["app"]["group_add"] == [group]


def test_the_gpu_variant_gives_one_gpu_to_all_three_containers():
    resources = kustomized("gpu")
    pod = resources["Deployment"]["spec"]["template"]["spec"]
    (claim,) = pod["resourceClaims"]
    assert (
        claim["resourceClaimTemplateName"] == resources["ResourceClaimTemplate"]["metadata"]["name"]
    )
    assert pod["shareProcessNamespace"]
    containers = by_name(pod["initContainers"] + pod["containers"])
    assert list(containers) == ["triton", "tensorlease", "app"]
    for container in containers.values():
        assert container["resources"]["claims"] == [{"name": claim["name"]}]
        assert "nvidia.com/gpu" not in container["resources"]["limits"]
    users = {
        tuple(c["securityContext"][f"runAs{k}"] for k in ("User", "Group"))
        for c in containers.values()
    }
    settings = yaml.safe_load(resources["ConfigMap"]["data"]["tensorlease.yaml"])
    assert users == {(settings["upstream"]["user"],) * 2}


def test_the_gpu_compose_file_has_one_user_and_one_set_of_namespaces():
    override = yaml.safe_load((DEPLOY / "compose.gpu.yaml").read_text())
    services = [base | override["services"][name] for name, base in COMPOSE["services"].items()]
    for key in ("user", "pid", "ipc", "deploy"):
        assert all(service[key] == services[0][key] for service in services), key
    holder = override["services"][services[0]["pid"].removeprefix("service:")]
    assert holder["ipc"] == "shareable"
    uid, gid = services[0]["user"].split(":")
    assert f"uid={uid},gid={gid}" in override["volumes"]["socket"]["driver_opts"]["o"]
