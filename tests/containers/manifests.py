"""Reads the files of deploy/."""

import dockerfile
import yaml

from support import ROOT

DEPLOY = ROOT / "deploy"


def image_instructions():
    """The Dockerfile's last stage, by Docker's own parser."""
    instructions = dockerfile.parse_file(str(DEPLOY / "Dockerfile"))
    last_start = max(index for index, line in enumerate(instructions) if line.cmd == "FROM")
    return {line.cmd: line.value for line in instructions[last_start:]}


def kustomized(folder):
    """The resources of a folder of deploy/kubernetes by their kind, with its patches applied."""
    folder = DEPLOY / "kubernetes" / folder
    kustomization = yaml.safe_load((folder / "kustomization.yaml").read_text())
    resources = {}
    for path in (folder / name for name in kustomization["resources"]):
        if path.is_dir():
            resources |= kustomized(path)
        else:
            resource = yaml.safe_load(path.read_text())
            resources[resource["kind"]] = resource
    for entry in kustomization.get("configMapGenerator", []):
        resources["ConfigMap"] = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": entry["name"]},
            "data": {name: (folder / name).read_text() for name in entry["files"]},
        }
    for entry in kustomization.get("patches", []):
        patch = yaml.safe_load((folder / entry["path"]).read_text())
        resources[patch["kind"]] = _merged(resources[patch["kind"]], patch)
    return resources


def by_name(items):
    return {item["name"]: item for item in items}


def _merged(base, patch):
    """Kubernetes' strategic merge, as far as we use it: lists merge by name, and null deletes."""
    if isinstance(base, list):
        return list(_merged(by_name(base), by_name(patch)).values())
    if not isinstance(base, dict):
        return patch
    changed = {key: _merged(base.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in (base | changed).items() if value is not None}
