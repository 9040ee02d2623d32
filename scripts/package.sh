# shellcheck shell=bash
# Part of ./dev: makes the Debian package from the ordinary build.

setup_package() {
  setup_build
  install_debian debhelper
}

setup_package_tests() {
  setup_package
  install_python tools dist
  install_debian bash-completion curl fish lintian man-db mmdebstrap systemd-container zsh
}

# command_package [FOLDER]
command_package() {
  setup_package
  configure
  build_daemon

  local destination=${1:-${build_folder:?}}
  make_stage
  mkdir -p "$destination" "${stage:?}/out"
  make_deb "$stage/out" "$(dpkg --print-architecture)" \
    DAEMON="$(realpath "${TENSORLEASE_BIN:-$build_folder/bin/tensorlease}")"
  say "built $destination/$(basename "$stage"/out/*.deb)"
  mv "$stage"/out/*.deb "$destination"
}

# Sets $stage to a new folder, which goes when this shell exits.
make_stage() {
  stage=$(mktemp --directory)
  # shellcheck disable=SC2064 # The variable may have changed by then.
  trap "rm -rf ${stage@Q}" EXIT
}

# make_deb FOLDER ARCHITECTURE NAME=VALUE...: the values are for debian/rules.
make_deb() {
  local built source=$stage/debian-$2/source
  built=$(realpath "$build_folder")
  # debhelper works inside debian/, so it is given a copy.
  mkdir -p "$source"
  cp --recursive debian "$source"
  if ! (cd "$source" && DEB_BUILD_OPTIONS=noautodbgsym DEB_RULES_REQUIRES_ROOT=no \
    dpkg-architecture --host-arch "$2" --command \
    debian/rules binary BUILD_FOLDER="$built" "${@:3}") >"$stage/log" 2>&1; then
    cat "$stage/log" >&2
    fail "debhelper could not make the package"
  fi
  mv "$source"/../*.deb "$1"
}
