# shellcheck shell=bash
# Part of ./dev: installs what is missing, and nothing else.

# What the daemon is built from.
setup_build() {
  # Debian 12's default Boost has no JSON that will do.
  local boost=""
  [[ $(system_name) != "debian 12" ]] || boost=1.81
  install_debian build-essential ccache cmake ninja-build pkg-config python3-venv \
    libabsl-dev libacl1-dev "libboost-json$boost-dev" "libboost$boost-dev" \
    libcli11-dev libexpected-dev libfmt-dev libgrpc++-dev libnghttp2-dev libprotobuf-dev \
    libssl-dev libsystemd-dev libuv1-dev libyaml-cpp-dev protobuf-compiler \
    protobuf-compiler-grpc zlib1g-dev
  install_cuda_header
}

setup_test_build() {
  setup_build
  install_debian libgmock-dev libgtest-dev
}

# A real Triton, and the Python client. Triton needs NumPy 1, so it has an environment of its own.
setup_triton() {
  setup_build
  install_debian python3-dev
  # Debian's torch is a fraction of the size of PyPI's, which brings CUDA along.
  make_environment triton --system-site-packages
  # For Python 3.13, pip has to compile NumPy 1, which is quicker without its variants for each
  # processor.
  install_python triton triton --no-deps --config-settings=setup-args=-Ddisable-optimization=true
  # The wheel has a library of Python 3.13, which does not fit Debian's modules.
  [[ $(system_name) == "debian 12" ]] ||
    ln --symbolic --force "/usr/lib/$(uname --machine)-linux-gnu/libpython3.13.so.1.0" \
      "$TENSORLEASE_CACHE"/triton/lib/*/site-packages/nvidia_pytriton.libs/libpython3-*
  install_python tools clients
}

setup_tests() {
  setup_triton
  install_debian acl git jq openssl strace
  setup_trained_models
  install_python tools tests
  setup_package_tests
  install_perf_analyzer
  setup_accelerator_tests
  install_prometheus
  install_go_program fullstorydev/grpcurl 1.9.3
  setup_gpu_bundle
  setup_buf
}

setup_trained_models() {
  install_debian python3-torch python3-torchvision
  install_python triton triton-tests --no-warn-conflicts # triton.txt names the conflict.
}

# The ends of the accelerator's range of tritonclient, and programs of others that are built on it.
setup_accelerator_tests() {
  # For Python 3.13, pip compiles this geventhttpclient, which GCC 14 would refuse.
  CFLAGS=-Wno-error=incompatible-pointer-types \
    install_alone tritonclient-oldest tritonclient==2.41.0 geventhttpclient==2.0.2 six==1.17.0
  install_alone tritonclient-newest tritonclient==2.76.0 protobuf==7.35.1
  install_opencv
  install_alone third-party tritony==0.0.23 orjson==3.13.0 reretry==0.11.8 \
    ultralytics==8.4.190 psutil==7.2.2
}

install_opencv() { install_alone opencv opencv-python-headless==4.11.0.86; }

# The bundle's packages are for its host's Python. CI rehearses it on such a Python, and in gVisor.
setup_gpu_bundle() (
  install_debian libseccomp2 runsc systemd
  local folder=$TENSORLEASE_CACHE/gpu-bundle
  local list=scripts/requirements/gpu-bundle.txt versions=scripts/requirements/versions.txt
  take_turn gpu-bundle
  if ! cat "$list" "$versions" | cmp --silent - "$folder/installed.txt"; then
    say "installing with pip into $folder: the GPU bundle's packages"
    rm -rf "$folder/packages"
    "$TENSORLEASE_CACHE/tools/bin/pip" install --quiet --no-compile --only-binary=:all: \
      --python-version 3.12 --target "$folder/packages" --ignore-installed \
      --requirement "$list" --constraint "$versions" >&2
    cat "$list" "$versions" >"$folder/installed.txt"
  fi
  if [[ ! -x $folder/python/bin/python3 ]] && command -v micromamba >/dev/null; then
    say "installing with micromamba into $folder/python: Python 3.12"
    micromamba create --quiet --yes --prefix "$folder/python" --channel conda-forge \
      python=3.12.15 >&2
  fi
)

setup_languages() {
  find_all_languages
  start_languages setup
  finish_jobs
  expect_no_failures
}

setup_clang() {
  install_debian clang-22
}

setup_sanitizers() {
  setup_clang
  install_debian libclang-rt-22-dev
}

setup_lint() {
  setup_c_lint
  setup_python_lint
  setup_buf
  setup_actionlint
  install_debian git shellcheck
}

setup_actionlint() {
  install_go_program rhysd/actionlint 1.7.12
}

setup_c_lint() {
  install_debian clang-format-22 clang-tidy-22
}

setup_python_lint() {
  install_python tools lint
  install_python tools clients # mypy reads the types of what the source imports.
}

setup_buf() {
  install_python tools buf
}

# Such as "debian 12" or "ubuntu 24.04".
system_name() (
  # shellcheck source=/dev/null
  source /etc/os-release 2>/dev/null || true
  echo "${ID:-$(uname)} ${VERSION_ID:-}"
)

check_system() {
  [[ $(system_name) == debian\ 1[23] ]] || fail "this is $(system_name), and ./dev needs Debian 12 or 13.
To use tensorlease here, install a release's wheel, tarball or .deb: see docs/install.md.
For ./dev, use a container, to which the tests need --privileged added:
  docker run --rm -it --shm-size=8g -v \"\$PWD\":/source -w /source debian:12 ./dev demo"
}

install_debian() (
  local installed package missing=() as_root=()
  installed=$'\n'$(dpkg-query --show --showformat='${db:Status-Status} ${Package}\n')$'\n'
  for package in "$@"; do
    [[ $installed == *$'\n'"installed $package"$'\n'* ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  take_turn apt
  say "installing with apt: ${missing[*]}"
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "there is no sudo. As root, run: apt install ${missing[*]}"
    as_root=(sudo)
  fi
  local apt_get=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq
    --option DPkg::Lock::Timeout=300)
  # One broken source fails the update, though the others may have all that is needed.
  "${apt_get[@]}" update >&2 || say "apt-get update failed; trying with the lists at hand"
  "${apt_get[@]}" install --no-install-recommends "${missing[@]}" >/dev/null
)

# make_environment NAME [FLAGS FOR VENV]
make_environment() (
  local folder=$TENSORLEASE_CACHE/$1
  take_turn "venv-$1"
  # pip comes last, so an environment that was interrupted has none.
  [[ ! -x $folder/bin/pip ]] || return 0
  install_debian python3-venv
  say "creating the Python environment $folder"
  /usr/bin/python3 -m venv "${@:2}" "$folder"
)

# install_python ENVIRONMENT LIST [FLAGS FOR PIP]
install_python() (
  local folder=$TENSORLEASE_CACHE/$1
  local list=scripts/requirements/$2.txt versions=scripts/requirements/versions.txt
  local record=$folder/installed-$2.txt
  make_environment "$1"
  ! cat "$list" "$versions" | cmp --silent - "$record" || return 0

  take_turn "pip-$1"
  say "installing with pip into $folder: $(sed 's/ *#.*//; /^$/d' "$list" | paste -sd' ')"
  "$folder/bin/pip" install --quiet --requirement "$list" --constraint "$versions" "${@:3}" >&2
  cat "$list" "$versions" >"$record"
)

# install_alone FOLDER PACKAGE...: without dependencies, in a folder to put on PYTHONPATH.
install_alone() (
  local folder=$TENSORLEASE_CACHE/$1
  take_turn "pip-$1"
  [[ ! -f $folder/installed.txt || $(<"$folder/installed.txt") != "${*:2}" ]] || return 0
  make_environment tools
  say "installing with pip into $folder: ${*:2}"
  rm -rf "$folder"
  "$TENSORLEASE_CACHE/tools/bin/pip" install --quiet --no-deps --no-compile --target "$folder" \
    "${@:2}" >&2
  echo "${*:2}" >"$folder/installed.txt"
)

# cuda.h comes from NVIDIA's wheel. CMake prefers an installed toolkit to it.
install_cuda_header() {
  local folder=$TENSORLEASE_CACHE/cuda
  cuda_include=$folder/nvidia/cuda_runtime/include
  [[ ! -f $cuda_include/cuda.h ]] || return 0
  make_environment tools
  say "installing with pip into $folder: nvidia-cuda-runtime-cu12, for cuda.h"
  "$TENSORLEASE_CACHE/tools/bin/pip" install --quiet --upgrade --no-deps --target "$folder" \
    --constraint scripts/requirements/versions.txt nvidia-cuda-runtime-cu12 >&2
}

# perf_analyzer, from the tritonclient wheel that matches our Triton.
install_perf_analyzer() {
  local folder=$TENSORLEASE_CACHE/perf-analyzer
  install_debian libb64-0d
  [[ ! -x $folder/bin/perf_analyzer ]] || return 0
  say "installing with pip into $folder: tritonclient 2.51.0, for perf_analyzer"
  "$TENSORLEASE_CACHE/tools/bin/pip" install --quiet --upgrade --no-deps --no-compile \
    --target "$folder" tritonclient==2.51.0 >&2
}

# Only the two programs are unpacked: installing their package would start a Prometheus.
install_prometheus() (
  [[ ! -x ${tools:?}/prometheus ]] || return 0
  take_turn apt
  say "unpacking into $tools: prometheus and promtool, from Debian"
  local folder package
  folder=$(mktemp --directory)
  cd "$folder" || return
  apt-get -qq download prometheus
  [[ $(system_name) == "debian 12" ]] || apt-get -qq download promtool
  for package in ./*.deb; do
    dpkg-deb --extract "$package" .
  done
  mv usr/bin/{promtool,prometheus} "$tools/"
  rm -r "$folder"
)

# install_conda FOLDER PACKAGE...: into that folder of the cache, from conda-forge.
install_conda() (
  local folder=$TENSORLEASE_CACHE/$1
  take_turn "conda-$1"
  [[ $(cat "$folder/installed" 2>/dev/null) != "${*:2}" ]] || return 0
  command -v micromamba >/dev/null || fail "install micromamba, which is needed for ${*:2}"
  say "installing with micromamba into $folder: ${*:2}"
  micromamba create --quiet --yes --prefix "$folder" --channel conda-forge "${@:2}" >&2
  echo "${*:2}" >"$folder/installed"
)

# install_go_program MODULE VERSION: for what Debian lacks. conda-forge's build takes seconds to
# fetch, and Go's minutes to compile.
install_go_program() (
  local name=${1##*/}
  local folder=$TENSORLEASE_CACHE/$name
  take_turn "$name"
  if [[ -x $folder/bin/$name ]] || command -v "$name" >/dev/null; then
    return 0
  elif command -v micromamba >/dev/null; then
    install_conda "$name" "$name=$2"
  elif command -v go >/dev/null; then
    say "installing with go into $folder: $name"
    GOBIN=$folder/bin go install "github.com/$1/cmd/$name@v$2"
  else
    say "cannot install $name without micromamba or Go"
  fi
)
