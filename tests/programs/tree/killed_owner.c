/* Those who wait for robust mutexes in shared memory learn that the process which held them has been killed. */
#include "check.h"

static void *inherit(void *mutex) {
    CHECK(pthread_mutex_lock(mutex) == EOWNERDEAD && !pthread_mutex_consistent(mutex) && !pthread_mutex_unlock(mutex));
    return NULL;
}

int main(void) {
    pthread_mutex_t *mutexes = (pthread_mutex_t *)map(PAGE, MAP_SHARED);
    pthread_t waiters[2];
    int locked[2];
    char byte;
    for (int i = 0; i < 4; i++) {
        pthread_mutexattr_t kind;
        pthread_mutexattr_init(&kind);
        pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
        pthread_mutexattr_setprotocol(&kind, i % 2 ? PTHREAD_PRIO_INHERIT : PTHREAD_PRIO_NONE);
        CHECK(!pthread_mutex_init(mutexes + i, &kind));
    }
    CHECK(!pipe(locked));
    pid_t owner = fork();
    if (!owner) {
        for (int i = 0; i < 4; i++) CHECK(!pthread_mutex_lock(mutexes + i));
        write(locked[1], "", 1);
        pause();
    }
    CHECK(read(locked[0], &byte, 1) == 1);
    for (int i = 0; i < 2; i++) waiters[i] = start_thread(inherit, mutexes + i);
    hold();
    for (int i = 0; i < 4; i++) CHECK(pthread_mutex_trylock(mutexes + i) == EBUSY);
    CHECK(!kill(owner, SIGKILL) && reap(owner) == -SIGKILL);
    for (int i = 0; i < 2; i++) CHECK(!pthread_join(waiters[i], NULL));
    for (int i = 2; i < 4; i++) CHECK(pthread_mutex_trylock(mutexes + i) == EOWNERDEAD);
    return passed();
}
