# shellcheck shell=bash
# Part of ./dev: runs the files of deploy/ under real engines. docs/containers.md describes it.

# command_test_cluster [FLAGS FOR PYTEST]
command_test_cluster() {
  ((EUID == 0)) || fail "test-cluster makes namespaces and cgroups, which needs root"
  grep --quiet :memory: /proc/self/cgroup ||
    fail "test-cluster needs cgroup v1: boot with systemd.unified_cgroup_hierarchy=0"
  prepare_for_pytest
  install_conda kubernetes kubernetes-{server,node,client}=1.34.3 etcd=3.4.16
  local dist=${TENSORLEASE_TEST_DIST:-}
  if [[ -z $dist ]]; then
    dist=build/cluster-dist
    command_dist --into "$dist" "$(uname --machine)"
  fi
  TENSORLEASE_TEST_DIST=$dist "${tools:?}/pytest" tests/cluster --verbose --timeout=1800 \
    --override-ini='python_files=check_*.py' "$@"
}
