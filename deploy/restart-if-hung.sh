#!/bin/sh
# Usage: restart-if-hung.sh 'PROBE' COMMAND...
#
# Becomes COMMAND, and kills it once PROBE has passed and then fails three times in a row. Docker
# only marks a hung container as unhealthy, but it restarts one that has died. The container needs
# `init: true`, since process 1 cannot be killed from inside.
probe=$1
shift

passes() { sh -c "$probe" >/dev/null 2>&1; }

(
  until passes; do sleep 2; done
  failures=0
  while [ "$failures" -lt 3 ]; do
    sleep 5
    if passes; then failures=0; else failures=$((failures + 1)); fi
  done
  echo "restart-if-hung: killing the program, since '$probe' failed three times in a row" >&2
  kill -KILL $$
) &
exec "$@"
