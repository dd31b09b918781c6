/* A periodic alarm keeps coming although it is always overdue when the job is frozen. */
#include "check.h"
#include <sys/time.h>

static volatile int ticks;

static void tick(int number) { ticks++; }

int main(void) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick, .sa_flags = SA_RESTART}, NULL);
    sigset_t alarm;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    sigprocmask(SIG_BLOCK, &alarm, NULL);
    CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 1}}, NULL));
    hold();
    sigprocmask(SIG_UNBLOCK, &alarm, NULL);
    while (ticks < 5) pause();
    return passed();
}
