/* Threads that compute and read every clock of the vDSO, for restarts on another kernel. */
#include "check.h"
#include <sched.h>
#include <sys/time.h>

enum { THREADS = 3 };
static volatile int stop;

/* Each reading agrees with the kernel's own, so the entry points and their data pages are this kernel's. */
static void read_clocks(void) {
    struct timespec fast, slow;
    struct timeval day;
    CHECK(!clock_gettime(CLOCK_MONOTONIC, &fast) && !syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &slow));
    CHECK(labs(slow.tv_sec - fast.tv_sec) < 30);
    CHECK(!gettimeofday(&day, NULL) && !syscall(SYS_clock_gettime, CLOCK_REALTIME, &slow));
    CHECK(labs(slow.tv_sec - day.tv_sec) < 30 && labs(slow.tv_sec - time(NULL)) < 30);
    CHECK(!clock_getres(CLOCK_MONOTONIC, &fast) && !fast.tv_sec && sched_getcpu() >= 0);
}

static void *work(void *sleeps) {
    static __thread char text[1000];
    double sum = 0;
    long steps = 0;
    /* One thread is nearly always inside the vDSO; the others also sleep, and use glibc's string functions. */
    for (double last = now(), next; !stop; last = next, steps++, sum += 0.5) {
        CHECK((next = now()) >= last && next < last + 600);
        if (!sleeps) continue;
        memset(text, 'a' + steps % 26, sizeof text - 1);
        CHECK(strlen(text) == sizeof text - 1 && !usleep(1000));
    }
    CHECK(sum == steps * 0.5);
    read_clocks();
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    read_clocks();
    for (long i = 0; i < THREADS; i++) threads[i] = start_thread(work, (void *)i);
    hold();
    stop = 1;
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL));
    return passed();
}
