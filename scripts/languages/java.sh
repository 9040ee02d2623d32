# shellcheck shell=bash
# The Java client. README.md here says what each function is for.

java_environment() {
  # A JVM that lives for seconds gains nothing from the optimising compiler.
  java_quick=(-XX:TieredStopAtLevel=1 -XX:+UseSerialGC)
  # A repository of our own, since a test installs the library.
  export MAVEN_OPTS="${java_quick[*]} -Dmaven.repo.local=${TENSORLEASE_CACHE:?}/java/repository"
  java_tools=$TENSORLEASE_CACHE/java/tools
  java_programs=(client-stubs/java/examples tests/{conformance/drivers,bench/programs}/java)
  java_programs+=(tests/java_client)
}

java_missing() {
  local version
  version=$(javac -J-XX:TieredStopAtLevel=1 -version 2>/dev/null | grep -oP '^javac \K\d+') || true
  ((${version:-0} >= 17)) && command -v mvn >/dev/null || echo "a JDK 17 or later, and Maven"
}

# java_maven POM CLASSPATH_FILE [GOAL...]
java_maven() {
  mvn --batch-mode --quiet --file "$1" -Dmdep.outputFile="$2" "${@:3}" \
    org.apache.maven.plugins:maven-dependency-plugin:3.8.1:build-classpath >&2
}

java_setup() {
  local list=scripts/languages/java-tools.xml
  ! cmp --silent "$list" "$java_tools.xml" || return 0
  say "fetching with Maven: google-java-format, Checkstyle and JUnit"
  java_maven "$list" "$java_tools.classpath"
  cp "$list" "$java_tools.xml"
}

# java_is_stale FILE PATH...
java_is_stale() { [[ ! -f $1 || -n $(find "${@:2}" -newer "$1" -print -quit) ]]; }

# Compiles the library, and the programs that use it. javac is the type checker too.
java_compile() {
  local library=$PWD/client-stubs/java sources junit
  if java_is_stale "${output:?}/compiled" "$library"/{pom.xml,src} proto; then
    java_maven "$library/pom.xml" "$output/libraries" compile -Dmaven.compiler.failOnWarning
  fi
  junit=$(tr : '\n' <"$java_tools.classpath" | grep -E '/(junit|hamcrest)[^/]*$' | paste -sd:)
  java_classpath=$output/classes:$library/target/classes:$(<"$output/libraries"):$junit
  if java_is_stale "$output/compiled" "$library"/{pom.xml,src} proto "${java_programs[@]}"; then
    rm -rf "$output/classes" && mkdir "$output/classes"
    mapfile -t sources < <(find "${java_programs[@]}" -name '*.java')
    javac "${java_quick[@]/#/-J}" -Xlint:all -Werror -d "$output/classes" \
      -cp "$java_classpath" "${sources[@]}"
    touch "$output/compiled"
  fi
}

# java_launcher FILE ARGUMENT...
java_launcher() {
  mkdir -p "$(dirname "$1")"
  printf '#!/usr/bin/env bash\nexec java -cp %q %s "$@"\n' "$java_classpath" "${*:2}" >"$1"
  chmod +x "$1"
}

java_build() {
  java_compile
  java_launcher "$output/driver" "${java_quick[@]}" Driver
  java_launcher "$output/junit" "${java_quick[@]}" org.junit.runner.JUnitCore
}

# All of its tests need a daemon, and are run by tests/java_client.
java_test() { :; }

java_sources() { find client-stubs/java/src "${java_programs[@]}" -name '*.java'; }

java_google_format() {
  local exports=(--add-exports=jdk.compiler/com.sun.tools.javac.{api,code,file,parser,tree,util})
  java_sources | xargs java "${java_quick[@]}" "${exports[@]/%/=ALL-UNNAMED}" \
    -cp "$(<"$java_tools.classpath")" com.google.googlejavaformat.java.Main "$@"
}

java_lint() {
  java_google_format --dry-run --set-exit-if-changed
  java_sources | xargs java "${java_quick[@]}" -Dorg.checkstyle.google.severity=error \
    -cp "$(<"$java_tools.classpath")" com.puppycrawl.tools.checkstyle.Main -c /google_checks.xml
  java_compile
}

java_format() { java_google_format --replace; }

java_bench() {
  java_compile
  java_launcher "${root:?}/build/bench/java" Bench
}
