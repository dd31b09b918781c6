/* Two processes stamp their private and shared pages at full speed. A sweep finds the stamps of the sweep before,
 * unless pages, or registers and pages, were saved at different times. */
#include "check.h"

enum { SIZE = 32 << 20, STEP = 4096 / sizeof(long) };

static void sweep(volatile long *private, volatile long *shared, long stamp) {
    for (size_t i = 0; i < SIZE / sizeof(long); i += STEP) {
        CHECK(private[i] == stamp && shared[i] == stamp);
        private[i] = shared[i] = stamp + 1;
    }
}

int main(void) {
    long *private = (long *)map(SIZE, MAP_PRIVATE), *shared = (long *)map(2 * SIZE, MAP_SHARED), stamp = 0;
    volatile int *stop = (int *)map(PAGE, MAP_SHARED);
    int swept[2];
    CHECK(!pipe(swept));
    pid_t child = fork();
    if (!child) shared += SIZE / sizeof(long);
    sweep(private, shared, stamp++);
    CHECK((child ? read(swept[0], &(char){0}, 1) : write(swept[1], "", 1)) == 1); /* no page is still untouched */
    if (child) announce();
    while (!*stop) {
        sweep(private, shared, stamp++);
        if (child) unlink("ping"), *stop = !access("go", F_OK);
    }
    sweep(private, shared, stamp);
    if (!child) return 0;
    CHECK(reap(child) == 0);
    return passed();
}
