/* Interval and POSIX timers keep their ids, targets, periods and remaining time, and go on firing. */
#include "check.h"
#include <sys/time.h>

static volatile int ticks;

static void tick(union sigval value) { ticks += value.sival_int; }

static timer_t arm(clockid_t clock, struct sigevent event, struct itimerspec setting) {
    timer_t timer;
    CHECK(!timer_create(clock, &event, &timer) && !timer_settime(timer, 0, &setting, NULL));
    return timer;
}

int main(void) {
    clockid_t clocks[] = {CLOCK_MONOTONIC, CLOCK_REALTIME, CLOCK_BOOTTIME, CLOCK_PROCESS_CPUTIME_ID};
    struct itimerspec distant = {{77}, {1000}}, often = {{0, 5000000}, {0, 5000000}}, left;
    struct sigevent queued = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGRTMIN + 2, .sigev_value = {42}};
    struct itimerval old;
    timer_t timers[4], gap;
    siginfo_t info;
    sigset_t mask;
    sigemptyset(&mask);
    sigaddset(&mask, SIGRTMIN + 2);
    sigprocmask(SIG_BLOCK, &mask, NULL);
    for (int i = 0; i < 4; i++) {
        gap = arm(CLOCK_MONOTONIC, queued, distant);
        timers[i] = arm(clocks[i], queued, distant);
        CHECK(!timer_delete(gap));
    }
    struct sigevent threaded = {.sigev_notify = SIGEV_THREAD, .sigev_notify_function = tick, .sigev_value = {1}};
    arm(CLOCK_MONOTONIC, threaded, often);
    for (int which = 0; which < 3; which++) CHECK(!setitimer(which, &(struct itimerval){{55}, {2000}}, NULL));
    hold();
    for (int which = 0; which < 3; which++) {
        CHECK(!getitimer(which, &old) && old.it_interval.tv_sec == 55);
        CHECK(old.it_value.tv_sec > 1700 && old.it_value.tv_sec <= 2000);
    }
    for (int i = 0; i < 4; i++) {
        CHECK(!timer_gettime(timers[i], &left) && left.it_interval.tv_sec == 77);
        CHECK(left.it_value.tv_sec > 700 && left.it_value.tv_sec <= 1000);
    }
    CHECK(timer_gettime(gap, &left) == -1);
    CHECK(!timer_settime(timers[0], 0, &often, NULL) && sigwaitinfo(&mask, &info) > 0);
    CHECK(info.si_code == SI_TIMER && info.si_value.sival_int == 42);
    for (int seen = ticks; ticks == seen;) usleep(1000);
    arm(CLOCK_MONOTONIC, queued, distant);
    return passed();
}
