#!/usr/bin/env bash
# Runs a sample under the `ckpt` in PATH, signals it, kills it, restarts it, and compares with an uninterrupted run.
set -euo pipefail

say() { printf '\n== %s\n' "$*"; }

# Waits until a command succeeds, and gives up if the job ends first.
await() {
    until "$@"; do
        kill -0 "$job" 2>/dev/null || { cat messages; echo "the job ended too early" >&2; exit 1; }
        sleep 0.01
    done
}

has_lines() { [ "$(wc -l <output)" -ge "$1" ]; }

command -v ckpt >/dev/null || { echo "ckpt is not in PATH: try 'make demo'" >&2; exit 1; }
scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$scratch"' EXIT
cp "$(dirname "$0")/primes.py" "$scratch"
cd "$scratch"
touch output messages

say "ckpt run --image primes.ckpt python3 primes.py >output &"
ckpt run --image primes.ckpt python3 primes.py >output 2>messages &
job=$!
await has_lines 2
cat output

say "kill -USR2 $job   # checkpoint, and go on"
kill -USR2 "$job"
await grep "checkpoint complete" messages

await has_lines $(($(wc -l <output) + 1))
say "kill -KILL $job   # the crash comes later, when the output is ahead of the image"
kill -KILL "$job"
wait "$job" 2>/dev/null || true
cat output

say "ckpt restart primes.ckpt"
ckpt restart primes.ckpt 2>&1 | cat
cat output

say "python3 primes.py | diff - output"
python3 primes.py | diff - output
echo "The restarted job gave the same result as an uninterrupted run."
