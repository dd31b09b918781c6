/* Pending signals stay pending, once each, in order, with their values, for the process or for their thread. */
#include "check.h"

static sigset_t all;
static pthread_barrier_t barrier;

static void expect(int number, int code, int value) {
    siginfo_t info;
    CHECK(sigtimedwait(&all, &info, &(struct timespec){0}) == number);
    if (number > 0) CHECK(info.si_code == code && (code != SI_QUEUE || info.si_value.sival_int == value));
}

static void *body(void *unused) {
    pthread_barrier_wait(&barrier);
    expect(SIGRTMIN + 1, SI_QUEUE, 77);
    expect(-1, 0, 0);
    return unused;
}

int main(void) {
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_t thread = start_thread(body, NULL);
    CHECK(!pthread_sigqueue(thread, SIGRTMIN + 1, (union sigval){77}));
    CHECK(!kill(getpid(), SIGUSR2) && !kill(getpid(), SIGTERM) && !kill(getpid(), SIGTERM));
    for (int i = 0; i < 100; i++) CHECK(!sigqueue(getpid(), SIGRTMIN, (union sigval){i}));
    hold();
    expect(SIGUSR2, SI_USER, 0);
    expect(SIGTERM, SI_USER, 0);
    for (int i = 0; i < 100; i++) expect(SIGRTMIN, SI_QUEUE, i);
    expect(-1, 0, 0);
    pthread_barrier_wait(&barrier);
    CHECK(!pthread_join(thread, NULL));
    return passed();
}
