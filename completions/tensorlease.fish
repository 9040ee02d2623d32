# Completion of tensorlease for fish.

function __tensorlease_command -a name description
    complete -c tensorlease -n __fish_use_subcommand -a $name -d $description
end

function __tensorlease_flag -a commands name description
    complete -c tensorlease -n "__fish_seen_subcommand_from $commands" -l $name -d $description $argv[4..]
end

complete -c tensorlease --no-files
complete -c tensorlease -n '__fish_seen_subcommand_from infer check-config' --force-files
complete -c tensorlease -l help -d 'Print help'
complete -c tensorlease -n __fish_use_subcommand -l version -d 'Print the version'
complete -c tensorlease -n 'not __fish_use_subcommand' -l socket -rF -d "The daemon's socket"

__tensorlease_command serve 'Run the daemon'
__tensorlease_command status 'Show whether all is well, and who holds which leases'
__tensorlease_command health 'Answer a probe'
__tensorlease_command doctor 'Try each step, and name the cause of a failure'
__tensorlease_command revoke 'Take a lease from its session, or end a session'
__tensorlease_command models "List Triton's models, or describe one"
__tensorlease_command load 'Load a model, or reload it'
__tensorlease_command unload 'Unload a model'
__tensorlease_command infer 'Run a model on .npy files or values'
__tensorlease_command check-config 'Print the settings that serve would run with'

set -l configured 'serve doctor check-config'
set -l users '(__fish_complete_users)'
__tensorlease_flag $configured config 'A file of settings' -rF
__tensorlease_flag $configured upstream "Triton's gRPC port" -x
__tensorlease_flag $configured upstream-http "Triton's HTTP port" -x
__tensorlease_flag $configured upstream-user 'The user that Triton runs as' -xa $users
__tensorlease_flag $configured instance "Names the daemon's files in /dev/shm" -x
__tensorlease_flag $configured log-level 'How much to log' -xa 'debug info warning error'
__tensorlease_flag 'status models' json 'Print JSON'
__tensorlease_flag 'status health load unload infer' timeout 'Give up after this long' -x
__tensorlease_flag 'health models infer' model-version "The model's version" -x
__tensorlease_flag status watch 'Keep the screen up to date'
__tensorlease_flag status interval 'Time between updates' -x
__tensorlease_flag status all 'Leave no row out'
__tensorlease_flag status pid "Only this process's sessions" -xa '(__fish_complete_pids)'
__tensorlease_flag status user "Only this user's sessions" -xa $users
__tensorlease_flag status session 'Only this session' -x
__tensorlease_flag health live 'Does the daemon answer?'
__tensorlease_flag health ready 'Can it serve inference?'
__tensorlease_flag health model 'Only this model need be ready' -x
__tensorlease_flag doctor as 'Try as this user' -xa $users
__tensorlease_flag doctor gpu 'Try GPU memory too'
__tensorlease_flag revoke lease 'The lease to take' -x
__tensorlease_flag revoke session 'The session to end' -x
__tensorlease_flag infer save 'Save the outputs there' -xa '(__fish_complete_directories)'
__tensorlease_flag infer output 'An output to ask for' -x
__tensorlease_flag infer sequence 'Run as a step of this sequence' -x
__tensorlease_flag infer start "The sequence's first step"
__tensorlease_flag infer end "The sequence's last step"
__tensorlease_flag infer split 'Send any number of rows, in batches'
__tensorlease_flag infer header 'A header for Triton, as NAME=VALUE' -x
