/* The monotonic clocks go on from the checkpoint, and a deadline on them stays as near as it was. */
#include "check.h"

int main(void) {
    clockid_t clocks[] = {CLOCK_MONOTONIC, CLOCK_BOOTTIME, CLOCK_MONOTONIC_RAW, CLOCK_MONOTONIC_COARSE};
    struct timespec before[4], after;
    for (int i = 0; i < 4; i++) clock_gettime(clocks[i], &before[i]);
    hold();
    for (int i = 0; i < 8; i++) {
        CHECK(!(i < 4 ? clock_gettime(clocks[i], &after) : syscall(SYS_clock_gettime, clocks[i % 4], &after)));
        CHECK(after.tv_sec >= before[i % 4].tv_sec && after.tv_sec < before[i % 4].tv_sec + 600);
    }
    CHECK(!clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &before[0], NULL));
    return passed();
}
