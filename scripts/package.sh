# shellcheck shell=bash
# Part of ./dev: makes the Debian package from the ordinary build.

setup_package() {
  setup_build
  install_debian debhelper
}

setup_package_tests() {
  setup_package
  install_debian bash-completion bubblewrap curl fish lintian man-db mmdebstrap systemd-container zsh
}

# command_package [FOLDER]
command_package() {
  setup_package
  configure
  build_daemon

  local destination=${1:-${build_folder:?}} built daemon stage package
  built=$(realpath "$build_folder")
  daemon=$(realpath "${TENSORLEASE_BIN:-$built/bin/tensorlease}")
  mkdir -p "$destination"

  # debhelper works inside debian/, so it is given a copy.
  stage=$(mktemp --directory)
  # shellcheck disable=SC2064 # The variable is gone by then.
  trap "rm -rf ${stage@Q}" EXIT
  mkdir "$stage/source"
  cp --recursive debian "$stage/source"
  if ! (cd "$stage/source" && DEB_BUILD_OPTIONS=noautodbgsym DEB_RULES_REQUIRES_ROOT=no \
    debian/rules binary BUILD_FOLDER="$built" DAEMON="$daemon") >"$stage/log" 2>&1; then
    cat "$stage/log" >&2
    fail "debhelper could not make the package"
  fi
  package=$(basename "$stage"/*.deb)
  mv "$stage/$package" "$destination"
  say "built $destination/$package"
}
