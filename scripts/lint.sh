# shellcheck shell=bash
# Part of ./dev: formats and checks the code. A warning is an error.

# The .proto files as they were last frozen, compiled. It needs no history, as a clone may have none.
api_baseline=proto/baseline.binpb

# Sorts the files under the given paths, or all, by language. Generated code is either ignored by
# git or excluded in pyproject.toml. A folder named LANG or LANG_client calls for that language.
find_files() {
  c_files=() c_units=() proto_files=() python_files=() shell_files=() typed_files=()
  workflows=()
  local -A owners=()
  local all file language
  mapfile -t all < <(all_languages)
  for file in "$@"; do
    [[ -e $file ]] || fail "there is no file or folder '$file'"
    [[ $file != /* ]] || fail "'$file' is outside this checkout, ${root:?}"
  done
  git rev-parse --git-dir >/dev/null || fail "the files to check are listed by git: use a clone"
  while IFS= read -r -d '' file; do
    [[ -f $file ]] || continue
    for language in "${all[@]}"; do
      [[ /$file != */$language?(_client)/* ]] || owners[$language]=1
    done
    [[ $file != client-stubs/python/*.py?(i) ]] || typed_files+=("$file")
    case $file in
      *.c | *.cc) c_files+=("$file") c_units+=("$file") ;;
      *.h) c_files+=("$file") ;;
      *.py | *.pyi) python_files+=("$file") ;;
      proto/*.proto | proto/buf.yaml) proto_files+=("$file") ;;
      .github/workflows/*) workflows+=("$file") ;;
      *.sh) shell_files+=("$file") ;;
      *) ! grep -qIE '^#!.*\b(ba)?sh$' <(head -n 1 "$file") || shell_files+=("$file") ;;
    esac
  done < <(git ls-files -z --cached --others --exclude-standard --deduplicate -- "$@")
  find_languages "${!owners[@]}"
}

lint_actionlint() { PATH=$TENSORLEASE_CACHE/actionlint/bin:$PATH actionlint "$@"; }
lint_clang_format() { clang-format-22 --dry-run --Werror "$@"; }
lint_ruff() { "${tools:?}/ruff" check --quiet "$@"; }
lint_ruff_format() { "$tools/ruff" format --quiet --diff "$@"; }
lint_shellcheck() { shellcheck --external-sources --source-path=SCRIPTDIR "$@"; }

# mypy follows imports, so it always takes all of the source; pyproject.toml says what that is.
lint_mypy() { "$tools/mypy" --no-error-summary; }

# buf too takes the whole module; proto/buf.yaml has the rules.
lint_buf() { "$tools/buf" lint proto && buf_format --diff --exit-code; }
lint_buf_breaking() { "$tools/buf" breaking proto --against "$api_baseline"; }

# Our declarations of others' formats stay compact.
buf_format() { "$tools/buf" format proto --path proto/tensorlease "$@"; }

# Prints what the compiler is given for each file: the file itself, or its target's unity file.
translation_units() {
  local unity_files file
  mapfile -t unity_files < <(grep -oP '"file": "\K.*/Unity/[^"]*' build/compile_commands.json)
  for file in "$@"; do
    grep --files-with-matches --fixed-strings "$root/$file\"" /dev/null "${unity_files[@]}" ||
      echo "$file"
  done | sort --unique
}

lint_clang_tidy() {
  translation_units "$@" | xargs -d '\n' -n 1 -P "$(cores)" \
    clang-tidy-22 -p build --quiet --extra-arg=-Wno-unknown-warning-option
}

# check LINTER FILE...
check() {
  (($# > 1)) || return 0
  say "$1"
  "lint_${1//-/_}" "${@:2}" || failed+=("$1")
}

lint_c_and_cpp() {
  ((${#c_files[@]} > 0)) || return 0
  setup_c_lint
  check clang-format "${c_files[@]}"
  ((${#c_units[@]} > 0)) || return 0
  configure_with_tests
  generate_headers
  check clang-tidy "${c_units[@]}"
}

command_lint() {
  find_files "$@"
  start_languages setup lint
  ((${#shell_files[@]} == 0)) || install_debian shellcheck
  check shellcheck "${shell_files[@]}"
  ((${#workflows[@]} == 0)) || setup_actionlint
  check actionlint "${workflows[@]}"
  ((${#python_files[@]} == 0)) || setup_python_lint
  check ruff-format "${python_files[@]}"
  check ruff "${python_files[@]}"
  check mypy "${typed_files[@]}"
  ((${#proto_files[@]} == 0)) || setup_buf
  check buf "${proto_files[@]}"
  check buf-breaking "${proto_files[@]}"
  lint_c_and_cpp
  finish_jobs
  expect_no_failures
  say "lint passed"
}

command_format() {
  find_files "$@"
  start_languages setup format
  if ((${#c_files[@]} > 0)); then
    install_debian clang-format-22
    clang-format-22 -i "${c_files[@]}"
  fi
  if ((${#python_files[@]} > 0)); then
    install_python tools lint
    "$tools/ruff" check --quiet --select I --fix-only "${python_files[@]}"
    "$tools/ruff" format --quiet "${python_files[@]}"
  fi
  if ((${#proto_files[@]} > 0)); then
    setup_buf
    buf_format --write
  fi
  finish_jobs
  expect_no_failures
}

# For a release. It refuses a breaking change, unless the old baseline has been deleted on purpose.
command_freeze_api() {
  setup_buf
  [[ ! -f $api_baseline ]] || lint_buf_breaking || fail "that breaks $api_baseline, which is kept"
  "$tools/buf" build proto --exclude-source-info --output "$api_baseline"
  say "wrote $api_baseline"
}
