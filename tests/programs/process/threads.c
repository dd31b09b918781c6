/* Each thread keeps its id, name, thread-local data, signal mask and robust list, and can be signalled and joined. */
#include "check.h"

enum { COUNT = 40 };
static pthread_barrier_t barrier;
static __thread long mine;

static void *body(void *argument) {
    char name[16], seen[16];
    void *head[2];
    size_t size;
    sigset_t mask;
    pid_t tid = gettid();
    int own_signal = SIGRTMIN + (long)argument % 20, received;
    mine = (long)argument;
    snprintf(name, sizeof name, "worker %ld", mine);
    prctl(PR_SET_NAME, name);
    sigemptyset(&mask);
    sigaddset(&mask, own_signal);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    CHECK(!syscall(SYS_get_robust_list, 0, &head[0], &size));
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    CHECK(gettid() == tid && mine == (long)argument);
    CHECK(!prctl(PR_GET_NAME, seen) && !strcmp(name, seen));
    CHECK(!syscall(SYS_get_robust_list, 0, &head[1], &size) && head[0] == head[1]);
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    for (int number = SIGRTMIN; number <= SIGRTMAX; number++)
        CHECK(sigismember(&mask, number) == (number == own_signal));
    CHECK(!sigwait(&mask, &received) && received == own_signal);
    return argument;
}

int main(void) {
    pthread_t threads[COUNT];
    void *result;
    pthread_barrier_init(&barrier, NULL, COUNT + 1);
    for (long i = 0; i < COUNT; i++) threads[i] = start_thread(body, (void *)i);
    pthread_barrier_wait(&barrier);
    hold();
    pthread_barrier_wait(&barrier);
    for (long i = 0; i < COUNT; i++) CHECK(!pthread_kill(threads[i], SIGRTMIN + i % 20));
    for (long i = 0; i < COUNT; i++) CHECK(!pthread_join(threads[i], &result) && result == (void *)i);
    return passed();
}
