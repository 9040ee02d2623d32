# shellcheck shell=bash
# Part of ./dev: makes what a release offers, around a daemon that runs on any current Linux.

declare -A debian_architectures=([x86_64]=amd64 [aarch64]=arm64)
oldest_glibc=2.34
# The Debian packages whose archives or headers end up in the portable daemon.
embedded_packages=(libabsl-dev libboost1.81-dev libboost-container1.81-dev libboost-json1.81-dev
  libc-ares-dev libcli11-dev libexpected-dev libfmt-dev libgrpc-dev libgrpc++-dev libnghttp2-dev
  libprotobuf-dev libre2-dev libssl-dev libuv1-dev libyaml-cpp-dev zlib1g-dev)

setup_dist() {
  [[ $(system_name) == "debian 12" ]] ||
    fail "what is built on a later system needs a later glibc than $oldest_glibc: use Debian 12"
  setup_package
  install_python tools dist
}

# command_dist [daemon] [--into FOLDER] [PROCESSOR...]
command_dist() {
  local destination=build/dist only_daemon="" processors=() processor
  while (($# > 0)); do
    case $1 in
      daemon) only_daemon=1 ;;
      --into) destination=${2:?--into needs a folder} && shift ;;
      x86_64 | aarch64) processors+=("$1") ;;
      *) fail "dist takes daemon, x86_64, aarch64 and --into FOLDER, but not '$1'" ;;
    esac
    shift
  done
  setup_dist
  if [[ -n $only_daemon ]]; then
    for processor in "${processors[@]:-$(uname --machine)}"; do
      with_portable_daemon "$processor" say_where_the_daemon_is
    done
    return
  fi

  ((${#processors[@]} > 0)) || processors=(x86_64 aarch64)
  make_stage
  mkdir -p "${stage:?}/out" "$destination"
  for processor in "${processors[@]}"; do
    with_portable_daemon "$processor" pack_daemon
  done
  pack_python_client
  (cd "$stage/out" && sha256sum -- * >../SHA256SUMS)
  rm -f "$destination"/tensorlease[-_]*.{deb,tar.gz,whl}
  mv "$stage"/out/* "$stage/SHA256SUMS" "$destination"
  say "built in $destination:" "$(cut -d' ' -f3 "$destination/SHA256SUMS" | paste -sd' ')"
}

# with_portable_daemon PROCESSOR COMMAND: builds $portable/{tensorlease,NOTICES}, then runs COMMAND.
with_portable_daemon() {
  local processor=$1 build_folder=build libraries=/ portable
  if [[ $processor == "$(uname --machine)" ]]; then
    configure
    ! grep --quiet '^TENSORLEASE_QUICK:BOOL=ON' build/CMakeCache.txt ||
      say "WARNING: build/ is a quick build, so this daemon is not optimised"
  else
    build_folder=build/$processor libraries=$TENSORLEASE_CACHE/root-$processor
    install_debian "g++-${processor/_/-}-linux-gnu"
    unpack_foreign_libraries
    TENSORLEASE_QUICK="" configure "CMAKE_TOOLCHAIN_FILE=${root:?}/packaging/Cross.cmake" \
      "TENSORLEASE_PROCESSOR=$processor" "TENSORLEASE_ROOT=$libraries"
  fi
  build portable/tensorlease
  portable=$(realpath "$build_folder/portable")
  check_portable
  print_notices >"$portable/NOTICES"
  "$2"
}

say_where_the_daemon_is() { say "built $build_folder/portable/tensorlease, and NOTICES beside it"; }

# apt works on lists of its own, so this machine's packages are left as they are.
unpack_foreign_libraries() (
  take_turn "root-$processor"
  local wanted=("${embedded_packages[@]}" libacl1-dev libsystemd-dev libstdc++6) file
  [[ $(cat "$libraries/unpacked" 2>/dev/null) != "${wanted[*]}" ]] || return 0
  say "unpacking into $libraries: Debian's libraries for $processor"
  make_stage
  mkdir -p "$stage"/{lists,archives}/partial
  touch "$stage/status"
  local architecture=${debian_architectures[$processor]}
  local apt_get=(apt-get -qq "-oDir::State=$stage" "-oDir::State::status=$stage/status"
    "-oDir::Cache=$stage" "-oAPT::Architecture=$architecture" "-oAPT::Architectures=$architecture"
    -oDebug::NoLocking=true -oAPT::Sandbox::User=root)
  "${apt_get[@]}" update >&2 || say "apt-get update failed; trying with the lists at hand"
  "${apt_get[@]}" install --download-only --no-install-recommends "${wanted[@]}" >&2
  rm -rf "$libraries"
  for file in "$stage"/archives/*.deb; do
    dpkg-deb --extract "$file" "$libraries"
  done
  # An absolute link would lead out of the root.
  while read -r file; do
    ln --symbolic --force --no-dereference "$libraries$(readlink "$file")" "$file"
  done < <(find "$libraries" -lname '/*')
  echo "${wanted[*]}" >"$libraries/unpacked"
)

# Everything that is packed promises these libraries, and no others.
check_portable() {
  local needed newest
  needed=$(readelf --dynamic "$portable/tensorlease" | grep -oP 'Shared library: \[\K[^]]+' |
    grep -vE '^(ld-linux.*|lib(acl|c|gcc_s|m|systemd))\.so' || true)
  [[ -z $needed ]] || fail "the portable daemon must not need $needed"
  newest=$(readelf --version-info "$portable/tensorlease" | grep -oP 'GLIBC_\K[\d.]+' |
    sort --version-sort | tail -n 1)
  sort --check=quiet --version-sort <<<"$newest"$'\n'"$oldest_glibc" ||
    fail "the portable daemon needs glibc $newest, and must run on $oldest_glibc"
}

print_notices() {
  local package file files=() licences
  local -A seen=()
  echo "The program tensorlease contains the libraries below, as Debian 12 builds them, and GCC's"
  echo "libstdc++ under the GCC Runtime Library Exception. These terms are theirs, not tensorlease's."
  for package in "${embedded_packages[@]}"; do
    file=$libraries/usr/share/doc/$package/copyright
    files+=("$file")
    printf '\n==== %s ====\n\n' "$package"
    # The packages of one source have the same text.
    local sum
    sum=$(sha256sum <"$file")
    if [[ -v seen[$sum] ]]; then
      echo "As ${seen[$sum]}."
    else
      seen[$sum]=$package
      cat "$file"
    fi
  done
  mapfile -t licences < <(grep -ohP '/usr/share/common-licenses/[\w.-]*\w' "${files[@]}" | sort -u)
  for file in "${licences[@]}"; do
    printf '\n==== %s ====\n\n' "$file"
    cat "$file"
  done
}

pack_daemon() {
  local version tree=$stage/$processor
  version=$(grep -oP '^CMAKE_PROJECT_VERSION:\w+=\K.*' "$build_folder/CMakeCache.txt")
  DESTDIR=$tree cmake --install "$build_folder" --prefix /usr --component daemon-files >/dev/null
  install -D "$portable/tensorlease" "$tree/usr/bin/tensorlease"
  cp "$portable/NOTICES" "$tree/usr/share/doc/tensorlease/"
  pack_wheel
  pack_tarball
  # A low level of compression takes a fraction of the time.
  DPKG_DEB_COMPRESSOR_LEVEL=1 make_deb "$stage/out" "${debian_architectures[$processor]}" \
    DAEMON="$portable/tensorlease" NOTICES="$portable/NOTICES" GLIBC="$oldest_glibc"
}

# pip puts what is in `scripts` on the PATH, and what is in `data` under the environment's root.
pack_wheel() {
  local name=tensorlease_daemon-$version wheel=$stage/wheel-$processor
  install -D "$tree/usr/bin/tensorlease" "$wheel/$name.data/scripts/tensorlease"
  install -D --mode=644 "$portable/NOTICES" "$wheel/$name.dist-info/licenses/NOTICES"
  mkdir "$wheel/$name.data/data"
  cp --recursive "$tree/usr/share" "$wheel/$name.data/data/"
  cat >"$wheel/$name.dist-info/METADATA" <<METADATA
Metadata-Version: 2.4
Name: tensorlease-daemon
Version: $version
Summary: The tensorlease daemon and command line, for safe zero-copy inference on NVIDIA Triton
Classifier: Operating System :: POSIX :: Linux
License-File: NOTICES
METADATA
  cat >"$wheel/$name.dist-info/WHEEL" <<WHEEL
Wheel-Version: 1.0
Generator: tensorlease
Root-Is-Purelib: false
Tag: py3-none-manylinux_${oldest_glibc/./_}_$processor
WHEEL
  "${tools:?}/wheel" pack --dest-dir "$stage/out" "$wheel" >/dev/null
}

pack_tarball() {
  local name=tensorlease-$version-linux-$processor
  mv "$tree/usr" "$stage/$name"
  mv "$tree/etc" "$stage/$name"
  cp packaging/install "$stage/$name"
  sed --in-place 's|=/usr/bin/tensorlease |=/usr/local/bin/tensorlease |' \
    "$stage/$name"/lib/systemd/system/*.service
  tar --create --gzip --file "$stage/out/$name.tar.gz" --directory "$stage" --sort=name \
    --owner=0 --group=0 --numeric-owner --mode=u+w,go=u-w "$name"
}

# setuptools writes beside the source, so it is given a copy.
pack_python_client() {
  cp --recursive client-stubs/python "$stage/client"
  rm -rf "$stage/client/build"
  "$tools/pip" wheel --quiet --no-deps --no-build-isolation --wheel-dir "$stage/out" "$stage/client"
}

# Runs what `./dev dist` makes on other systems and processors.
command_test_dist() {
  ((EUID == 0)) || fail "test-dist boots other systems, which needs root"
  prepare_for_pytest
  install_debian qemu-user
  install_conda glibc-$oldest_glibc "sysroot_linux-64=$oldest_glibc" libgcc=15 libstdcxx=15
  command_dist x86_64 aarch64
  TENSORLEASE_TEST_DIST=$root/build/dist TENSORLEASE_TEST_SYSTEMS="bookworm trixie" \
    "$tools/pytest" tests/package/{test_dist,other_systems}.py "$@"
}
