# shellcheck shell=bash
# Part of ./dev: the checks that are too long for CI. docs/reliability.md describes them.

command_soak() {
  local parts=(simulation mutants differential chaos streams flatness threads fuzz) part
  if (($# == 0)); then
    for part in "${parts[@]}"; do
      "soak_$part"
    done
    say "every part of the soak passed"
  elif [[ " ${parts[*]} " == *" $1 "* ]]; then
    "soak_$1" "${@:2}"
  else
    fail "the soak has no part '$1', only: ${parts[*]}"
  fi
}

require_whole_number() {
  [[ $2 =~ ^(0|[1-9][0-9]{0,11})$ ]] || fail "$1 must be a whole number, not '$2'"
}

# Each core takes one range of seeds.
soak_simulation() {
  local schedules=${1:-1000000} first=${TENSORLEASE_FIRST_SEED:-0}
  require_whole_number "the number of schedules" "$schedules"
  require_whole_number TENSORLEASE_FIRST_SEED "$first"
  ((schedules > 0)) || fail "the number of schedules must be at least 1"
  setup_build
  configure_with_tests
  build bin/broker_tests
  local started=$SECONDS end=$((first + schedules)) share=$(((schedules - 1) / $(cores) + 1)) seed
  for ((seed = first; seed < end; seed += share)); do
    ((seed + share <= end)) || share=$((end - seed))
    echo "TENSORLEASE_FIRST_SEED=$seed TENSORLEASE_SCHEDULES=$share" \
      build/bin/broker_tests --gtest_brief=1 --gtest_filter='Simulation.Promises*'
  done | xargs -L 1 -P "$(cores)" env || fail "the simulation failed"
  say "$schedules schedules from seed $first passed in $((SECONDS - started)) s"
}

soak_mutants() {
  setup_build
  configure_with_tests
  build bin/broker_tests
  /usr/bin/python3 tests/unit/broker/mutants.py
}

soak_differential() {
  setup_triton
  configure_with_tests
  build_daemon
  build triton_echo
  (run_module differential "$@")
}

soak_chaos() { run_with_real_processes chaos "$@"; }
soak_streams() { run_with_real_processes streams "$@"; }
soak_flatness() { run_with_real_processes flatness "$@"; }

run_with_real_processes() {
  setup_triton
  configure_with_tests
  build_daemon
  build triton_tardy
  (run_module chaos "$@")
}

# Chaos keeps the workers and the upstream's completion thread busy. These tests add gRPC clients,
# copies on workers, and GPU memory.
soak_threads() {
  prepare_for_sanitized_tests
  build_sanitized thread bin/tensorlease
  local -x TENSORLEASE_BIN=${root:?}/build-thread/bin/tensorlease
  expect_no_reports run_module chaos chaos --clients=100 --daemons=5 --hand-overs=5 --tritons=2 "$@"
  expect_no_reports run_pytest_in_parallel \
    tests/api/test_{grpc,leases,pins,streams}.py tests/cuda/test_{cleanup,leases}.py
  say "TSan reported nothing"
}

# With 0 seconds, each target only runs what its corpus has.
soak_fuzz() {
  local seconds=${1:-60} targets=("${@:2}") limit=-runs=0 target
  require_whole_number "the seconds for each target" "$seconds"
  ((seconds == 0)) || limit=-max_total_time=$seconds
  build_sanitized address bin/fuzz
  local program=build-address/bin/fuzz known
  known=$(env --unset=TENSORLEASE_FUZZ_TARGET $program)
  ((${#targets[@]} > 0)) || mapfile -t targets <<<"$known"
  for target in "${targets[@]}"; do
    grep --quiet --line-regexp --fixed-strings -- "$target" <<<"$known" ||
      fail "there is no fuzz target '$target', only: ${known//$'\n'/ }"
    local folder=build-address/fuzz/$target
    mkdir -p "$folder/corpus"
    if ! ASAN_OPTIONS=${symbolizer:?} TENSORLEASE_FUZZ_TARGET=$target $program "$folder/corpus" \
      "$limit" -timeout=20 -print_funcs=0 -artifact_prefix="$folder/" &>"$folder/log"; then
      tail --lines=80 "$folder/log" >&2
      fail "fuzzing failed. To run it again: TENSORLEASE_FUZZ_TARGET=$target $program FILE"
    fi
    say "fuzzed $target:" \
      "$(awk '/DONE/ { print substr($1, 2), "inputs,", $4, "edges" }' "$folder/log")"
  done
}
