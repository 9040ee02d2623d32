# shellcheck shell=bash
# Part of ./dev: builds what the benchmark needs for the parts and languages asked for, and runs it.

command_bench() {
  setup_triton
  local plan need language with=() others=()
  mkdir -p "${build_folder:?}"
  # This also answers --help and refuses bad flags, before anything is built.
  plan=$(run_module bench --print-needs "$@")
  if [[ $plan == usage:* ]]; then
    echo "$plan"
    return
  fi
  configure_with_tests
  build_daemon
  build triton_probe triton_flood triton_echo
  for need in $plan; do
    case $need in
      trained) setup_trained_models ;;
      video) setup_trained_models && install_opencv ;;
      plot) install_python tools bench ;;
      costs) install_debian strace && build count_allocations ;;
      cpp) build bench_cpp && with+=(cpp) ;;
      *) others+=("$need") ;;
    esac
  done
  find_languages "${others[@]}"
  # shellcheck disable=SC2154  # find_languages sets it.
  for language in "${languages[@]}"; do
    "${root:?}/dev" language "$language" setup bench
    with+=("$language")
  done
  # In a subshell, so that the languages that were skipped are named afterwards.
  (run_module bench "$@" "--languages=${with[*]}")
}
