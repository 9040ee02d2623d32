#compdef tensorlease

_tensorlease_input() {
  if compset -P 1 '*='; then
    _files -g '*.npy(-.)'
  else
    _message 'NAME=FILE or NAME=VALUE'
  fi
}

_tensorlease_arguments() {
  local -a flags=(
    '(- *)--help[print help]'
    "--socket=[the daemon's socket]:socket:_files"
  )
  local -a settings=(
    '--config=[a file of settings]:file:_files -g "*.y(a|)ml(-.)"'
    "--upstream=[Triton's gRPC port]:address:"
    "--upstream-http=[Triton's HTTP port]:address:"
    '--upstream-user=[the user that Triton runs as]:user:_users'
    "--instance=[names the daemon's files in /dev/shm]:name:"
    '--log-level=[how much to log]:level:(debug info warning error)'
  )
  local json='--json[print JSON]'
  local timeout='--timeout=[give up after this long]:time:'
  local version="--model-version=[the model's version]:version:"

  case $words[1] in
    serve) flags+=($settings) ;;
    check-config) flags+=($settings '::file:_files -g "*.y(a|)ml(-.)"') ;;
    doctor)
      flags+=($settings '--as=[try as this user]:user:_users' '--gpu[try GPU memory too]')
      ;;
    status)
      flags+=(
        $json $timeout
        '--watch[keep the screen up to date]'
        '--interval=[time between updates]:time:'
        '--all[leave no row out]'
        "*--pid=[only this process's sessions]:pid:_pids"
        "*--user=[only this user's sessions]:user:_users"
        '*--session=[only this session]:number or name:'
      )
      ;;
    health)
      flags+=(
        $timeout
        '(--ready)--live[does the daemon answer?]'
        '(--live)--ready[can it serve inference?]'
        '(--live)--model=[only this model need be ready]:model:'
        "--model-version=[the model's version]:version:"
      )
      ;;
    revoke)
      flags+=(
        '(--session)--lease=[the lease to take]:number:'
        '(--lease)--session=[the session to end]:number:'
      )
      ;;
    models) flags+=($json $version '::model:') ;;
    load | unload) flags+=($timeout ':model:') ;;
    infer)
      flags+=(
        $timeout $version
        '--save=[save the outputs there]:folder:_files -/'
        '*--output=[an output to ask for]:name:'
        '(--split)--sequence=[run as a step of this sequence]:id:'
        "--start[the sequence's first step]"
        "--end[the sequence's last step]"
        '(--sequence)--split[send any number of rows, in batches]'
        '*--header=[a header for Triton]:NAME=VALUE:'
        ':model:' '*:input:_tensorlease_input'
      )
      ;;
  esac
  _arguments $flags
}

local -a commands=(
  'serve:run the daemon'
  'status:show whether all is well, and who holds which leases'
  'health:answer a probe'
  'doctor:try each step, and name the cause of a failure'
  'revoke:take a lease from its session, or end a session'
  "models:list Triton's models, or describe one"
  'load:load a model, or reload it'
  'unload:unload a model'
  'infer:run a model on .npy files or values'
  'check-config:print the settings that serve would run with'
)
_arguments \
  '(- *)--help[print help]' \
  '(- *)--version[print the version]' \
  ':command:{_describe command commands}' \
  '*::argument:_tensorlease_arguments'
