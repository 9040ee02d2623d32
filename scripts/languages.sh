# shellcheck shell=bash
# Part of ./dev: the client libraries with toolchains of their own. See languages/README.md.

languages=()

all_languages() {
  find "${root:?}/scripts/languages" -name '*.sh' -printf '%f\n' | sed 's/\.sh$//' | sort
}

is_language() { [[ -f $root/scripts/languages/$1.sh ]]; }

# Always a process of its own: that keeps environments apart, and `set -e` in force under `||`.
command_language() {
  (($# > 1)) || fail "usage: ./dev language LANG STEP..."
  local language=$1 step
  is_language "$language" || fail "there is no language '$language': $(all_languages | xargs)"
  output=$root/build/languages/$language
  mkdir -p "$output"
  # shellcheck source=/dev/null
  source "$root/scripts/languages/$language.sh"
  "${language}_environment"
  for step in "${@:2}"; do
    declare -F "${language}_$step" >/dev/null || fail "$language has no step '$step'"
    cd "$root" || return
    "${language}_$step"
  done
}

# find_languages LANG...: puts those with a toolchain in $languages, and the rest in $skipped.
find_languages() {
  languages=() skipped=()
  local language missing
  for language in "$@"; do
    missing=$("$root/dev" language "$language" missing)
    if [[ -z $missing ]]; then
      languages+=("$language")
    elif [[ -n ${TENSORLEASE_REQUIRE_LANGUAGES:-} ]]; then
      fail "$language needs $missing, and \$TENSORLEASE_REQUIRE_LANGUAGES forbids skipping it"
    else
      skipped+=("$language: it needs $missing")
    fi
  done
  report_skipped
  # Once more at the end, where it is seen.
  ((${#skipped[@]} == 0)) || trap report_skipped EXIT
}

find_all_languages() {
  local all
  mapfile -t all < <(all_languages)
  find_languages "${all[@]}"
}

report_skipped() {
  local line
  for line in "${skipped[@]}"; do
    say "******** SKIPPED $line ********"
  done
}

# start_languages STEP...: a job for each of $languages.
start_languages() {
  local language
  for language in "${languages[@]}"; do
    start_job "$language" language "$language" "$@"
  done
}
