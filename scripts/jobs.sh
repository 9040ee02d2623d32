# shellcheck shell=bash
# Part of ./dev: runs its commands side by side, and keeps them out of each other's way.

declare -A running_jobs=()
# What has failed so far. Commands go on, so that one run shows all that is wrong.
failed=()

# start_job NAME ARGUMENT...: runs `./dev ARGUMENT...` in the background, with NAME before each line.
start_job() {
  # Bash would have a background command ignore Ctrl-C.
  (env --default-signal=INT "${root:?}/dev" "${@:2}" 2>&1 | sed --unbuffered "s/^/[$1] /" >&2) &
  running_jobs[$1]=$!
}

# Waits for every job, and adds the names of those that failed to $failed.
finish_jobs() {
  local name
  for name in "${!running_jobs[@]}"; do
    wait "${running_jobs[$name]}" || failed+=("$name")
  done
  running_jobs=()
}

expect_no_failures() {
  ((${#failed[@]} == 0)) || fail "failed: ${failed[*]}"
}

# take_turn NAME: waits until no other ./dev holds that name, and holds it until this subshell ends.
take_turn() {
  local lock
  mkdir -p "$TENSORLEASE_CACHE/locks"
  exec {lock}>"$TENSORLEASE_CACHE/locks/$1"
  flock "$lock"
}
