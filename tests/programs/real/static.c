/* The steps of check.py, in a static executable that leaves some of its output in stdio's buffer. */
// cflags: -static
#include "check.h"

static long work(long state) {
    srand48(state);
    for (int i = 0; i < 300000; i++) state ^= lrand48();
    return state;
}

int main(void) {
    long state = 1;
    for (int step = 0; step < 12; step++) {
        long result = work(state);
        if (step == 3) close(creat("ready", 0644));
        while (step == 3 && access("go", F_OK)) CHECK(work(state) == result);
        if (step == 8) close(creat("overran", 0644)), await_file("end");
        printf("%d %ld\n", step, state = result);
        if (step % 2) fflush(stdout);
    }
}
