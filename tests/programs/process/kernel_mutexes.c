/* The kernel still knows the owners of robust and priority-inheriting mutexes. */
#include "check.h"

static pthread_mutex_t robust, inheriting;
static volatile int locked;

static void *die_as_owner(void *unused) {
    CHECK(!pthread_mutex_lock(&robust));
    locked = 1;
    CHECK(!pthread_mutex_lock(&inheriting) && !pthread_mutex_unlock(&inheriting));
    return unused;
}

int main(void) {
    pthread_mutexattr_t kinds[2];
    pthread_mutexattr_init(&kinds[0]);
    pthread_mutexattr_init(&kinds[1]);
    pthread_mutexattr_setrobust(&kinds[0], PTHREAD_MUTEX_ROBUST);
    pthread_mutexattr_setprotocol(&kinds[1], PTHREAD_PRIO_INHERIT);
    CHECK(!pthread_mutex_init(&robust, &kinds[0]) && !pthread_mutex_init(&inheriting, &kinds[1]));
    CHECK(!pthread_mutex_lock(&inheriting));
    start_thread(die_as_owner, NULL);
    while (!locked) sched_yield();
    hold();
    CHECK(!pthread_mutex_unlock(&inheriting) && pthread_mutex_lock(&robust) == EOWNERDEAD);
    return passed();
}
