/* remaining_time CALL...: the calls are half way through their timeout at the checkpoint, and wait for the rest. */
#include "check.h"
#include <linux/futex.h>
#include <poll.h>
#include <semaphore.h>
#include <sys/select.h>

enum { SECONDS = 3 };
static volatile double resumed;

static void *wait_in(void *call) {
    struct timespec span = {SECONDS}, rest, deadline;
    sigset_t never;
    sem_t empty;
    int word = 0, timed_out = 0;
    double began = now();
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += SECONDS;
    sigemptyset(&never);
    sem_init(&empty, 0, 0);
#define CALL(name, outcome) if (!strcmp(call, name)) timed_out = outcome
    CALL("nanosleep", !nanosleep(&span, &rest));
    CALL("select", !select(0, NULL, NULL, NULL, &(struct timeval){SECONDS}));
    CALL("ppoll", !ppoll(NULL, 0, &span, NULL));
    CALL("clock_nanosleep", !clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &deadline, NULL));
    CALL("sem_clockwait", sem_clockwait(&empty, CLOCK_MONOTONIC, &deadline) && errno == ETIMEDOUT);
    CALL("usleep", !usleep(SECONDS * 1000000));
    CALL("poll", !poll(NULL, 0, SECONDS * 1000));
    CALL("futex", syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &span) && errno == ETIMEDOUT);
    CALL("sigtimedwait", sigtimedwait(&never, NULL, &span) < 0 && errno == EAGAIN);
    double ended = now();
    int early = ended - began < SECONDS - 0.25, late = resumed && ended - resumed > SECONDS - 0.5;
    if (timed_out && !early && !late) return NULL;
    dprintf(2, "%s %s after %.2f s\n", (char *)call, timed_out ? "timed out" : "failed", ended - began);
    return call;
}

int main(int argc, char **argv) {
    pthread_t threads[argc];
    void *failed;
    int failures = 0;
    for (int i = 1; i < argc; i++) threads[i] = start_thread(wait_in, argv[i]);
    usleep(SECONDS * 500000);
    hold();
    resumed = now();
    for (int i = 1; i < argc; i++) failures += pthread_join(threads[i], &failed) || failed;
    CHECK(!failures);
    return passed();
}
