# gate MADE AWAITED: makes one file and waits for another.
: >"$1"
until [ -e "$2" ]; do sleep 0.01; done
