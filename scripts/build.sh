# shellcheck shell=bash
# Part of ./dev: configures and builds.

# `build_sanitized` overrides it.
build_folder=build

# configure [NAME=VALUE...]: runs CMake, unless the folder has these settings already.
configure() {
  local settings=("TENSORLEASE_CUDA_INCLUDE_DIR=${cuda_include:?}" "$@")
  # A later compiler's new warnings should stop nobody's build.
  [[ $(system_name) != "debian 12" ]] || settings+=(TENSORLEASE_WERROR=ON)
  local flags=() current="" setting
  if [[ -n ${TENSORLEASE_QUICK:-} && ! -f $build_folder/CMakeCache.txt ]]; then
    setup_clang
    local -x CC=clang-22 CXX=clang++-22
    settings+=(TENSORLEASE_QUICK=ON)
  fi
  if [[ -f $build_folder/build.ninja && -f $build_folder/CMakeCache.txt ]]; then
    current=$(sed -E 's/^([A-Z_]+):[A-Z]+=/\1=/' "$build_folder/CMakeCache.txt")
  elif [[ -f $build_folder/Makefile ]]; then
    say "$build_folder/ was configured for Make; configuring it anew for Ninja"
    rm "$build_folder/Makefile"
    flags+=(--fresh)
  fi
  for setting in "${settings[@]}"; do
    grep --quiet --line-regexp --fixed-strings "$setting" <<<"$current" || flags+=("-D$setting")
  done
  ((${#flags[@]} == 0)) ||
    cmake -B "$build_folder" -G Ninja --log-level=WARNING "${flags[@]}" >&2
}

configure_with_tests() {
  setup_test_build
  configure TENSORLEASE_BUILD_TESTS=ON "$@"
}

# Two Ninjas in one folder would damage its logs.
build() {
  flock --close "$build_folder" \
    cmake --build "$build_folder" --parallel "$(cores)" --target "$@" >&2
}

cores() { echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"; }

build_daemon() {
  [[ -n ${TENSORLEASE_BIN:-} ]] || build bin/tensorlease
}

# All but the unit tests, which take longest to compile.
build_for_pytest() {
  local targets=(client-stubs/cpp/all) file
  for file in tests/*/CMakeLists.txt; do
    [[ $file == tests/unit/* ]] || targets+=("$(dirname "$file")/all")
  done
  build_daemon
  build "${targets[@]}"
}

# What clang-tidy needs to parse our code, without compiling anything.
generate_headers() {
  local headers
  build build.ninja
  mapfile -t headers < <(ninja -C build -t targets all | grep -oP '^[^/].*\.pb\.h(?=:)')
  build "${headers[@]}"
}
