/* Timers keep their clocks, deadlines, intervals and unread expiries. */
#include "check.h"
#include <poll.h>
#include <sys/timerfd.h>

static int timer(int clock, int flags, long seconds, long nanoseconds, long interval) {
    int fd = timerfd_create(clock, TFD_NONBLOCK);
    CHECK(!timerfd_settime(fd, flags, &(struct itimerspec){{interval, 0}, {seconds, nanoseconds}}, NULL));
    return fd;
}

static double left(int fd, long interval) {
    struct itimerspec setting;
    CHECK(!timerfd_gettime(fd, &setting) && setting.it_interval.tv_sec == interval);
    return setting.it_value.tv_sec + setting.it_value.tv_nsec / 1e9;
}

static uint64_t ticks(int fd) {
    uint64_t count = 0;
    CHECK(read(fd, &count, sizeof count) == sizeof count || errno == EAGAIN);
    return count;
}

int main(void) {
    long start = now(), wall = time(NULL);
    int disarmed = timer(CLOCK_MONOTONIC, 0, 0, 0, 0), relative = timer(CLOCK_BOOTTIME, 0, 1000, 0, 7);
    int absolute = timer(CLOCK_MONOTONIC, TFD_TIMER_ABSTIME, start + 2000, 0, 0);
    int of_day = timer(CLOCK_REALTIME, TFD_TIMER_ABSTIME | TFD_TIMER_CANCEL_ON_SET, wall + 3000, 0, 0);
    int overrun = timer(CLOCK_REALTIME, TFD_TIMER_ABSTIME, wall - 4500, 0, 1000);
    int expired = timer(CLOCK_MONOTONIC, 0, 0, 1, 0), quick = timerfd_create(CLOCK_MONOTONIC, 0);
    CHECK(!timerfd_settime(quick, 0, &(struct itimerspec){{0, 2000000}, {0, 2000000}}, NULL));
    CHECK(poll(&(struct pollfd){expired, POLLIN}, 1, -1) == 1 && poll(&(struct pollfd){overrun, POLLIN}, 1, -1) == 1);
    hold();
    CHECK(left(disarmed, 0) == 0 && !ticks(disarmed));
    CHECK(left(relative, 7) > 800 && left(relative, 7) < 1001 && !ticks(relative));
    double due = left(absolute, 0);
    due += now();
    CHECK(due >= start + 2000 && due < start + 2200); /* never early by the job's own clock */
    due = left(of_day, 0);
    due += time(NULL);
    CHECK(due > wall + 2998 && due < wall + 3002);
    CHECK(ticks(overrun) == 5 && left(overrun, 1000) > 300 && left(overrun, 1000) < 501);
    CHECK(ticks(expired) == 1 && !ticks(expired) && left(expired, 0) == 0);
    CHECK(ticks(quick) && ticks(quick) && ticks(quick));
    return passed();
}
