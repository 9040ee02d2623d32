# shellcheck shell=bash
# The TypeScript client. See README.md in this folder.

typescript_environment() {
  typescript_library=${root:?}/client-stubs/typescript
  typescript_driver=$root/tests/conformance/drivers/typescript
  typescript_benchmark=$root/tests/bench/programs/typescript
  export npm_config_update_notifier=false npm_config_fund=false npm_config_audit=false
}

typescript_missing() {
  command -v npm >/dev/null && node -e 'process.exit(Symbol.dispose ? 0 : 1)' &>/dev/null ||
    echo "Node 20.5 or later, with npm"
}

typescript_setup() {
  cd "$typescript_library" || return
  local record=node_modules/installed-package-lock.json
  ! cmp --silent package-lock.json "$record" || return 0
  say "installing with npm into $PWD/node_modules"
  npm ci --ignore-scripts --loglevel=error >&2
  cp package-lock.json "$record"
}

typescript_build() {
  npm run --silent --prefix "$typescript_library" build
  typescript_install_program "$typescript_driver/driver.js" "${output:?}/driver"
}

typescript_test() {
  npm test --silent --prefix "$typescript_library"
}

typescript_bench() {
  npm run --silent --prefix "$typescript_library" build
  typescript_install_program "$typescript_benchmark/bench.js" "$root/build/bench/typescript"
}

typescript_lint() {
  typescript_biome ci --error-on-warnings
  ! grep '"resolved"' "$typescript_library/package-lock.json" ||
    fail "package-lock.json names a registry: install with the library's .npmrc"
  npm run --silent --prefix "$typescript_library" check
}

typescript_format() {
  typescript_biome check --write
}

typescript_biome() {
  cd "$typescript_library" || return
  node_modules/.bin/biome "$@" --config-path=biome.json . "$typescript_driver" "$typescript_benchmark"
}

# typescript_install_program SOURCE EXECUTABLE: copies it to where it can import "tensorlease".
typescript_install_program() {
  local copy=$output/programs/${1##*/}
  mkdir -p "$output/programs/node_modules" "$(dirname "$2")"
  ln -sfn "$typescript_library" "$output/programs/node_modules/tensorlease"
  cp "$1" "${copy%.js}.mjs"
  printf '#!/usr/bin/env bash\nexec node %q "$@"\n' "${copy%.js}.mjs" >"$2"
  chmod +x "$2"
}
