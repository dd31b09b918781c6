# A pipeline that holds with its pipes full, then passes if every byte came through once. See check.h.
set -eu -o pipefail

await() { until [ -e "$1" ]; do rm -f ping; sleep 0.05; done; }
publish() { echo "$nonce" >publishing; mv publishing "$1"; }

nonce=$SRANDOM
sum=$(seq 100000 | gzip -1 | { head -c 1000; publish ready; await go; cat; } | gzip -d | md5sum)
[ "$sum" = "$(seq 100000 | md5sum)" ]
publish verdict
await end
