/* Numbers flow through a pipe at full speed, and each arrives once. */
#include "check.h"

int main(void) {
    int ends[2];
    CHECK(!pipe(ends));
    pid_t child = fork();
    if (!child) {
        FILE *pipe = fdopen(ends[1], "w");
        close(ends[0]);
        for (long next = 0;; next++) fwrite(&next, sizeof next, 1, pipe);
    }
    FILE *pipe = fdopen(ends[0], "r");
    long expected = 0, number;
    announce();
    for (int last = 0; !last; unlink("ping")) {
        last = !access("go", F_OK);
        for (int i = 0; i < 50000; i++) CHECK(fread(&number, sizeof number, 1, pipe) && number == expected++);
    }
    CHECK(!kill(child, SIGTERM) && reap(child) == -SIGTERM);
    return passed();
}
