/* A SIGUSR2 that the job sends to itself, in any way, reaches its handler. */
#include "check.h"

static volatile sig_atomic_t count;

static void on_signal(int number) { count++; }

static void signal_self(void) {
    count = 0;
    CHECK(!raise(SIGUSR2) && !kill(getpid(), SIGUSR2) && !sigqueue(getpid(), SIGUSR2, (union sigval){0}));
    pid_t child = fork();
    if (!child) _exit(kill(getppid(), SIGUSR2));
    CHECK(reap(child) == 0 && count == 4);
}

int main(void) {
    signal(SIGUSR2, on_signal);
    signal_self();
    hold();
    CHECK(count == 4);
    signal_self();
    return passed();
}
