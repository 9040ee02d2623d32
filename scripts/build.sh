# shellcheck shell=bash
# Part of ./dev: configures and builds in build/.

# configure [NAME=VALUE...]: runs CMake, unless build/ has these settings already.
configure() {
  local settings=(TENSORLEASE_WERROR=ON "TENSORLEASE_CUDA_INCLUDE_DIR=${cuda_include:?}" "$@")
  local flags=() current="" setting
  if [[ -f build/build.ninja && -f build/CMakeCache.txt ]]; then
    current=$(sed -E 's/^([A-Z_]+):[A-Z]+=/\1=/' build/CMakeCache.txt)
  elif [[ -f build/Makefile ]]; then
    say "build/ was configured for Make; configuring it anew for Ninja"
    rm build/Makefile
    flags+=(--fresh)
  fi
  for setting in "${settings[@]}"; do
    grep --quiet --line-regexp --fixed-strings "$setting" <<<"$current" || flags+=("-D$setting")
  done
  ((${#flags[@]} == 0)) || cmake -B build -G Ninja --log-level=WARNING "${flags[@]}" >&2
}

configure_with_tests() {
  install_debian libgmock-dev libgtest-dev
  configure TENSORLEASE_BUILD_TESTS=ON
}

build() {
  cmake --build build --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "$@" >&2
}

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
