# shellcheck shell=bash
# Part of ./dev: runs tests with the daemon under a sanitizer. Any report is a failure.

# The end-to-end tests that run under ASan: few enough for CI, and yet they reach every layer.
sanitized_tests=(
  tests/api/test_{bad_requests,client_death,daemon_lifecycle,edge_cases,grpc,http2,layouts}.py
  tests/api/test_{models,overload,pins,sequences,split,streams,triton_errors}.py
  tests/chaos/test_chaos.py::test_kills_at_random_instants_give_no_wrong_answer_and_leave_nothing
  tests/cli/test_{infer,status}.py
  tests/contract/test_{cancellation,resending}.py
  tests/cuda/test_{cleanup,failures}.py
  tests/dropin/test_{copying,cures,pass_through,restarts,streams}.py
  tests/neighbours/test_{damaged_files,quotas,waiting}.py
  tests/restarts/test_{adoption,hand_over,sequences}.py
  tests/service/test_{metrics,reload}.py
)

# It comes with GCC, unlike LLVM's own.
symbolizer=external_symbolizer_path=/usr/bin/addr2line

# build_sanitized address|thread TARGET...: in build-address/ or build-thread/.
build_sanitized() {
  setup_build
  setup_sanitizers
  build_folder=build-$1 CC=clang-22 CXX=clang++-22 configure_with_tests "TENSORLEASE_SANITIZE=$1"
  build_folder=build-$1 build "${@:2}"
}

# What runs inside Triton, and the emulated GPU driver, come from the ordinary build.
prepare_for_sanitized_tests() {
  setup_tests
  configure_with_tests
  build tests/{chaos,cuda,models}/all
}

# expect_no_reports COMMAND...: a report counts even if it is from a process that a test meant to
# fail, or whose output no one reads.
expect_no_reports() {
  local reports status=0
  reports=$(mktemp --directory)
  chmod 1777 "$reports" # Some daemons run as other users.
  local options="log_path=$reports/report:$symbolizer"
  (
    export ASAN_OPTIONS=$options:detect_leaks=1
    export UBSAN_OPTIONS=$options:print_stacktrace=1
    # TSan would stall the daemon to name the frames of every report that it then suppresses.
    export TSAN_OPTIONS=$options:symbolize=0:suppressions=${root:?}/tests/chaos/tsan-suppressions.txt
    "$@"
  ) || status=$?
  if [[ -n $(ls "$reports") ]]; then
    tail --verbose --lines=+1 "$reports"/* >&2
    fail "a sanitizer reported the above; the reports are kept in $reports"
  fi
  rmdir "$reports"
  return "$status"
}

run_sanitized_unit_tests() {
  TENSORLEASE_SCHEDULES=100 build_folder=build-address run_ctest
}

build_for_sanitize() {
  build_sanitized address bin/tensorlease tests/unit/all
}

command_sanitize() {
  prepare_for_sanitized_tests
  export TENSORLEASE_BIN=$root/build-address/bin/tensorlease
  if (($# > 0)); then
    build_sanitized address bin/tensorlease
    expect_no_reports "${tools:?}/pytest" "$@"
    return
  fi
  build_for_sanitize
  expect_no_reports run_sanitized_unit_tests
  soak_fuzz 0
  expect_no_reports run_pytest_in_parallel "${sanitized_tests[@]}"
  say "ASan and UBSan reported nothing"
}
