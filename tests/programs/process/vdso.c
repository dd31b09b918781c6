/* A thread that is nearly always inside the vDSO sees a clock that never goes back and agrees with the kernel's. */
#include "check.h"

static volatile int stop;

static void *watch(void *unused) {
    for (double last = now(), next; !stop; last = next) CHECK((next = now()) >= last);
    return unused;
}

int main(void) {
    pthread_t thread = start_thread(watch, NULL);
    hold();
    stop = 1;
    CHECK(!pthread_join(thread, NULL));
    struct timespec fast, slow;
    CHECK(!clock_gettime(CLOCK_REALTIME, &fast) && !syscall(SYS_clock_gettime, CLOCK_REALTIME, &slow));
    CHECK(labs(slow.tv_sec - fast.tv_sec) < 30 && labs(time(NULL) - slow.tv_sec) < 30);
    return passed();
}
