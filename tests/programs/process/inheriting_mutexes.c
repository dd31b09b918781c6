/* A priority-inheriting mutex excludes, times out, and passes to those who were waiting for it. */
#include "check.h"

#define THREADS 4
#define ROUNDS 200

static pthread_mutex_t mutex;
static volatile long count;

static void *add(void *unused) {
    for (int round = 0; round < ROUNDS; round++) {
        CHECK(!pthread_mutex_lock(&mutex));
        long before = count;
        sched_yield();
        count = before + 1;
        CHECK(!pthread_mutex_unlock(&mutex));
    }
    return unused;
}

static void *give_up(void *unused) {
    clockid_t clocks[] = {CLOCK_REALTIME, CLOCK_MONOTONIC};
    CHECK(pthread_mutex_trylock(&mutex) == EBUSY && pthread_mutex_unlock(&mutex) == EPERM);
    for (int i = 0; i < 2; i++) {
        struct timespec limit, then;
        clock_gettime(clocks[i], &limit);
        limit.tv_sec += (limit.tv_nsec += 20000000) / 1000000000, limit.tv_nsec %= 1000000000;
        CHECK(pthread_mutex_clocklock(&mutex, clocks[i], &limit) == ETIMEDOUT && !clock_gettime(clocks[i], &then));
        CHECK(then.tv_sec > limit.tv_sec || then.tv_nsec >= limit.tv_nsec);
    }
    return unused;
}

int main(void) {
    pthread_mutexattr_t kind;
    pthread_t threads[THREADS];
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setprotocol(&kind, PTHREAD_PRIO_INHERIT);
    pthread_mutexattr_settype(&kind, PTHREAD_MUTEX_ERRORCHECK);
    CHECK(!pthread_mutex_init(&mutex, &kind) && !pthread_mutex_lock(&mutex));
    for (int i = 1; i < THREADS; i++) threads[i] = start_thread(add, NULL);
    hold();
    threads[0] = start_thread(add, NULL);
    CHECK(!pthread_join(start_thread(give_up, NULL), NULL) && pthread_mutex_lock(&mutex) == EDEADLK && !count);
    CHECK(!pthread_mutex_unlock(&mutex));
    for (int i = 0; i < THREADS; i++) CHECK(!pthread_join(threads[i], NULL));
    CHECK(count == THREADS * ROUNDS && !pthread_mutex_trylock(&mutex) && !pthread_mutex_unlock(&mutex));
    return passed();
}
