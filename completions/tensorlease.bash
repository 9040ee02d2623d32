# Completion of tensorlease for bash. It needs bash-completion.
# shellcheck shell=bash

_tensorlease_flags() {
  local settings='--config --socket --upstream --upstream-http --upstream-user --instance --log-level'
  case $1 in
    serve | check-config) echo "$settings" ;;
    doctor) echo "$settings --as --gpu" ;;
    status) echo --json --watch --interval --all --pid --user --session --timeout --socket ;;
    health) echo --live --ready --model --model-version --timeout --socket ;;
    revoke) echo --lease --session --socket ;;
    models) echo --model-version --json --socket ;;
    load | unload) echo --timeout --socket ;;
    infer)
      echo --save --output --model-version --sequence --start --end --split --header --timeout --socket
      ;;
  esac
}

_tensorlease_offer() {
  mapfile -t COMPREPLY < <(compgen "$@" -- "$cur")
}

_tensorlease() {
  # shellcheck disable=SC2034 # _init_completion sets them all.
  local cur prev words cword split
  _init_completion -s || return

  if ((cword == 1)); then
    if [[ $cur == -* ]]; then
      _tensorlease_offer -W '--help --version'
    else
      _tensorlease_offer -W 'serve status health doctor revoke models load unload infer check-config'
    fi
    return
  fi

  local command=${words[1]}
  case $prev in
    --config) _filedir 'y?(a)ml' ;;
    --socket) _filedir ;;
    --save) _filedir -d ;;
    --log-level) _tensorlease_offer -W 'debug info warning error' ;;
    --as | --user | --upstream-user) _tensorlease_offer -u ;;
    --pid) _pids ;;
    --upstream | --upstream-http | --instance | --interval | --timeout) ;;
    --lease | --session | --output | --model | --model-version | --sequence | --header) ;;
    *)
      if [[ $command == infer && $cur == [^-]*=* ]]; then
        cur=${cur#*=}
        _filedir npy
      elif [[ $command == check-config && $cur != -* ]]; then
        _filedir 'y?(a)ml'
      elif [[ $cur == -* || $command != @(infer|models|load|unload) ]]; then
        _tensorlease_offer -W "--help $(_tensorlease_flags "$command")"
      fi
      ;;
  esac
}

complete -F _tensorlease tensorlease
