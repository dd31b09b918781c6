/* A subreaper still inherits orphans, and a parent's death still sends its signal. */
#include "check.h"

int main(void) {
    int up[2];
    pid_t grandchild;
    CHECK(!pipe(up) && !prctl(PR_SET_CHILD_SUBREAPER, 1L));
    pid_t child = fork();
    if (!child) {
        if (!fork()) {
            CHECK(!prctl(PR_SET_PDEATHSIG, (long)SIGUSR1));
            grandchild = getpid();
            write(up[1], &grandchild, sizeof grandchild);
        }
        for (;;) pause();
    }
    CHECK(read(up[0], &grandchild, sizeof grandchild) > 0);
    hold();
    CHECK(!kill(child, SIGTERM) && reap(child) == -SIGTERM);
    CHECK(reap(grandchild) == -SIGUSR1);
    return passed();
}
