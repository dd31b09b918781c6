# Bash functions that take a self-checking program (see programs/check.h) through ckpt inside a guest.

lives=0
# Starting a process is slow under emulation, so waiting is a read, with a timeout, of this silent pipe.
exec {silent}<> <(:)

fail() { echo "failed: $*"; exit 1; }

# launch COMMAND...: starts it as $job. Its messages go to $log, and are shown when the script ends.
launch() {
    log=life-$$-$((++lives)).log
    : >"$log"
    "$@" >>"$log" 2>&1 {silent}<&- &
    job=$!
    trap 'kill -KILL $job 2>/dev/null || true; tail -n 40 life-$$-*.log' EXIT
}

# await CONDITION...: waits until it holds, and fails if the job ends first.
await() {
    until "$@"; do
        kill -0 "$job" 2>/dev/null || "$@" || { wait "$job" && :; fail "the job exited $? before: $*"; }
        read -r -t 0.1 -u "$silent" || true
    done
}

# start [OPTION...] PROGRAM...: runs it under ckpt until it holds.
start() { launch ckpt run --image job.ckpt "$@"; await test -e ready; }

# resume [OPTION...]: restarts the program and waits for a sign of life.
resume() { launch ckpt restart "$@" job.ckpt; : >ping; await test ! -e ping; }

said() { [[ $(<"$log") =~ $1 ]]; }

# Once in each life.
checkpoint() {
    kill -USR2 "$job"
    await said 'checkpoint complete|cannot checkpoint'
    said 'checkpoint complete' || fail "no checkpoint"
}

crash() { kill -KILL "$job"; wait "$job" 2>/dev/null || true; }

# Lets the program run its checks.
verify() {
    : >go
    await test -e verdict
    cmp ready verdict || fail "the program that passed is not the one that started"
    rm go verdict
}

finish() { verify; : >end; wait "$job" || fail "the job exited $?"; rm end; }

# The checks must pass in the job that carries on, and after a restart.
round_trip() { start "$@"; checkpoint; verify; crash; resume; finish; }
