# shellcheck shell=bash
# The Rust client. README.md here says what each function is for.

rust_environment() {
  export PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
  # One folder and one profile for everything, so that the dependencies are compiled once.
  export CARGO_TARGET_DIR=${TENSORLEASE_CACHE:?}/rust
  export CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0
}

rust_missing() {
  local version
  version=$(cargo --version 2>/dev/null | cut -d' ' -f2) || true
  sort --check=quiet --version-sort <<<$'1.88\n'"$version" || echo "Rust 1.88 or later"
}

rust_cargo() { (cd client-stubs/rust && cargo --quiet "$@"); }

# Checkouts share the target folder. Cargo compares only the times of files, and would take what a
# different checkout built for this one's. All of our crates depend on build.rs.
rust_claim_target() {
  local owner=$CARGO_TARGET_DIR/checkout
  [[ -z ${rust_has_target:-} ]] || return 0
  take_turn rust
  rust_has_target=1
  [[ ! -f $owner || $(<"$owner") != "${root:?}" ]] || return 0
  touch client-stubs/rust/build.rs
  mkdir -p "$CARGO_TARGET_DIR"
  echo "$root" >"$owner"
}

rust_setup() {
  rust_cargo fetch --locked --target "$(rustc --print host-tuple)"
}

rust_build() {
  local program name
  rust_claim_target
  rust_cargo build --locked --workspace --bin driver --test with_daemon \
    --message-format json-render-diagnostics >"${output:?}/built.json"
  # A test's program has a hash in its name.
  while read -r program; do
    name=${program##*/}
    cp --remove-destination "$program" "$output/${name%-*}"
  done < <(grep -oP '"executable":"\K[^"]+' "$output/built.json")
}

# The tests that need a daemon are run by tests/rust_client.
rust_test() {
  rust_claim_target
  rust_cargo test --locked --doc
}

rust_lint() {
  local clippy
  clippy=$(command -v clippy-driver) || fail "there is no Clippy: rustup component add clippy"
  rust_cargo fmt --all --check
  rust_claim_target
  # `cargo clippy` would go through every dependency a second time.
  RUSTC_WORKSPACE_WRAPPER=$clippy CLIPPY_ARGS=--deny=warnings \
    rust_cargo build --locked --workspace --all-targets
}

rust_format() {
  rust_cargo fmt --all
}

rust_bench() {
  rust_claim_target
  rust_cargo build --locked --release --package bench
  install -D "$CARGO_TARGET_DIR/release/bench" "${root:?}/build/bench/rust"
}
