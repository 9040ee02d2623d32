# shellcheck shell=bash
# Part of ./dev: builds what tests need, and runs them.

command_test() {
  local part=${1:-}
  case ${part%/} in
    "") test_everything ;;
    tests/unit | tests/unit/*) test_units "$@" ;;
    client-stubs/*) test_client "$(cut -d/ -f2 <<<"$part")" "${@:2}" ;;
    tests | tests/conformance* | tests/installed* | -*)
      find_all_languages
      test_with_languages "setup build" "$@"
      ;;
    *)
      prepare_for_pytest
      exec "${tools:?}/pytest" "$@"
      ;;
  esac
}

test_everything() {
  build_everything
  start_languages test
  run_ctest || failed+=("unit tests")
  finish_jobs
  local folders
  mapfile -t folders < <(test_folders)
  run_pytest_in_parallel "${folders[@]}" || failed+=(pytest)
  expect_no_failures
}

# Those with the longest files come first, so that no worker is left to finish alone.
test_folders() {
  local slow=(tests/{installed,package,trained,chaos,conformance})
  printf '%s\n' "${slow[@]}" tests/*/ | sed 's|/$||' | awk '!seen[$0]++'
}

# Downloads need no processor, and most toolchains use one core at a time, so all run at once.
build_everything() {
  find_all_languages
  setup_test_build
  start_job downloads setup tests
  start_languages setup build
  configure_with_tests || failed+=(cmake)
  ((${#failed[@]} > 0)) || build all || failed+=(C++)
  finish_jobs
  expect_no_failures
}

test_units() {
  configure_with_tests
  if [[ ${1%/} == tests/unit ]]; then
    build tests/unit/all
    run_ctest "${@:2}"
  else
    local program
    program=bin/$(cut -d/ -f3 <<<"$1")_tests
    build "$program"
    exec "build/$program" "${@:2}"
  fi
}

# test_client LANG [FLAGS]: all that concerns one client library.
test_client() {
  [[ -d client-stubs/$1 ]] || fail "there is no client in client-stubs/$1"
  local paths=() path
  for path in tests/conformance "tests/$1_client" "tests/installed/test_$1.py"; do
    [[ ! -e $path ]] || paths+=("$path")
  done
  ! is_language "$1" || TENSORLEASE_REQUIRE_LANGUAGES=1 find_languages "$1"
  test_with_languages "setup build test" "${paths[@]}" --language "$1" "${@:2}"
}

# test_with_languages 'STEP...' ARGUMENT...: takes $languages through the steps, then runs pytest.
test_with_languages() {
  local steps
  read -ra steps <<<"$1"
  prepare_for_pytest
  start_languages "${steps[@]}"
  finish_jobs
  expect_no_failures
  "$tools/pytest" "${@:2}"
}

prepare_for_pytest() {
  setup_tests
  [[ -z ${TENSORLEASE_BUILD:-} ]] || return 0
  configure_with_tests
  build_for_pytest
}

command_test_gpu() {
  prepare_for_pytest
  run_module cuda.on_hardware "$@"
}

run_ctest() {
  ctest --test-dir "${build_folder:?}" --output-on-failure --no-tests=error --timeout 300 \
    --parallel "$(nproc)" --progress "$@"
}

# Tests mostly wait, so there are more workers than cores. Each has a Triton of its own.
run_pytest_in_parallel() {
  local workers=$(($(nproc) + 1))
  "$tools/pytest" --numprocesses="${TENSORLEASE_TEST_WORKERS:-$((workers < 6 ? workers : 6))}" \
    --dist=loadfile --no-loadscope-reorder "$@"
}
