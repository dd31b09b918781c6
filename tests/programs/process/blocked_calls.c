/* Calls that were blocked stay blocked, never see EINTR, and end when their event comes. */
#include "check.h"
#include <linux/futex.h>
#include <poll.h>
#include <sys/select.h>

enum { CALLS = 11 };
static int ends[2], word, entered;
static volatile int released;
static pid_t child;

static void nothing(int number) {}

static void *block(void *which) {
    struct pollfd readable = {ends[0], POLLIN};
    struct timespec distant = {1000};
    sigset_t none, wanted;
    fd_set set;
    char byte;
    sigemptyset(&none);
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR1);
    FD_ZERO(&set);
    FD_SET(ends[0], &set);
    __sync_fetch_and_add(&entered, 1);
    switch ((long)which) {
    case 0: CHECK(read(ends[0], &byte, 1) == 1 && byte == 'x'); break;
    case 1: CHECK(poll(&readable, 1, -1) == 1); break;
    case 2: CHECK(poll(&readable, 1, 1000000) == 1); break;
    case 3: CHECK(ppoll(&readable, 1, &distant, &none) == 1); break;
    case 4: CHECK(select(ends[0] + 1, &set, NULL, NULL, NULL) == 1); break;
    case 5: CHECK(!syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, NULL) || errno == EAGAIN); break;
    case 6: CHECK(!syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &distant) || errno == EAGAIN); break;
    case 7: CHECK(reap(child) == 9); break;
    case 8: CHECK(sigwaitinfo(&wanted, NULL) == SIGUSR1); break;
    case 9: CHECK(sigtimedwait(&wanted, NULL, &distant) == SIGUSR1); break;
    case 10: CHECK(sigsuspend(&none) == -1); break;
    }
    sigprocmask(SIG_BLOCK, NULL, &wanted); /* the mask that ppoll and sigsuspend put aside is back */
    if (!released || !sigismember(&wanted, SIGUSR1)) dprintf(2, "call %ld\n", (long)which);
    CHECK(released && sigismember(&wanted, SIGUSR1));
    return NULL;
}

int main(void) {
    pthread_t threads[CALLS];
    sigset_t mask;
    char byte;
    sigemptyset(&mask);
    sigaddset(&mask, SIGUSR1);
    sigprocmask(SIG_BLOCK, &mask, NULL);
    signal(SIGUSR1, nothing);
    CHECK(!pipe(ends));
    if (!(child = fork())) _exit(read(ends[0], &byte, 1) == 1 ? 9 : 1);
    for (long i = 0; i < CALLS; i++) threads[i] = start_thread(block, (void *)i);
    while (__sync_fetch_and_add(&entered, 0) < CALLS) sched_yield();
    hold();
    released = word = 1;
    CHECK(write(ends[1], "xxx", 3) == 3);
    syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 2);
    for (int i = 8; i < CALLS; i++) CHECK(!pthread_kill(threads[i], SIGUSR1));
    for (int i = 0; i < CALLS; i++) CHECK(!pthread_join(threads[i], NULL));
    return passed();
}
