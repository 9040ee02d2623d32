# shellcheck shell=bash
# Part of ./dev: formats and checks the code. A warning is an error.

# Sorts the files under the given paths, or all, by language. Generated code is either ignored by
# git or excluded in pyproject.toml.
find_files() {
  c_files=() c_units=() python_files=() shell_files=()
  local file
  for file in "$@"; do
    [[ -e $file ]] || fail "there is no file or folder '$file'"
  done
  git rev-parse --git-dir >/dev/null || fail "the files to check are listed by git: use a clone"
  while IFS= read -r -d '' file; do
    [[ -f $file ]] || continue
    case $file in
      *.c | *.cc) c_files+=("$file") c_units+=("$file") ;;
      *.h) c_files+=("$file") ;;
      *.py | *.pyi) python_files+=("$file") ;;
      *.sh) shell_files+=("$file") ;;
      *) ! grep -qIE '^#!.*\b(ba)?sh$' <(head -n 1 "$file") || shell_files+=("$file") ;;
    esac
  done < <(git ls-files -z --cached --others --exclude-standard --deduplicate -- "$@")
}

lint_clang_format() { clang-format-22 --dry-run --Werror "$@"; }
lint_ruff() { "${tools:?}/ruff" check --quiet "$@"; }
lint_ruff_format() { "$tools/ruff" format --quiet --diff "$@"; }
lint_shellcheck() { shellcheck --external-sources --source-path=SCRIPTDIR "$@"; }

# mypy follows imports, so it always takes all of the source; pyproject.toml says what that is.
lint_mypy() { "$tools/mypy" --no-error-summary; }

lint_clang_tidy() {
  printf '%s\0' "$@" | xargs -0 -n 1 -P "$(cores)" \
    clang-tidy-22 -p build --quiet --extra-arg=-Wno-unknown-warning-option
}

# check LINTER FILE...: a failure is noted, so that one run shows all that is wrong.
check() {
  (($# > 1)) || return 0
  say "$1"
  "lint_${1//-/_}" "${@:2}" || failed+=("$1")
}

command_lint() {
  local failed=()
  setup_lint
  find_files "$@"
  if ((${#c_units[@]} > 0)); then
    configure_with_tests
    generate_headers
  fi
  check shellcheck "${shell_files[@]}"
  check ruff-format "${python_files[@]}"
  check ruff "${python_files[@]}"
  check mypy "${python_files[@]}"
  check clang-format "${c_files[@]}"
  check clang-tidy "${c_units[@]}"
  ((${#failed[@]} == 0)) || fail "failed: ${failed[*]}"
  say "lint passed"
}

command_format() {
  setup_format
  find_files "$@"
  if ((${#c_files[@]} > 0)); then
    clang-format-22 -i "${c_files[@]}"
  fi
  if ((${#python_files[@]} > 0)); then
    "$tools/ruff" check --quiet --select I --fix-only "${python_files[@]}"
    "$tools/ruff" format --quiet "${python_files[@]}"
  fi
}
