/* Locks that record their owner's thread id are still ours. */
#include "check.h"

static pthread_mutex_t checked = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static pthread_mutex_t recursive = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pthread_rwlock_t exclusive = PTHREAD_RWLOCK_INITIALIZER;

static void *contend(void *unused) {
    CHECK(!pthread_mutex_lock(&checked) && !pthread_rwlock_rdlock(&exclusive));
    return unused;
}

int main(void) {
    CHECK(!pthread_mutex_lock(&checked) && !pthread_mutex_lock(&recursive) && !pthread_rwlock_wrlock(&exclusive));
    pthread_t waiter = start_thread(contend, NULL);
    hold();
    CHECK(pthread_mutex_lock(&checked) == EDEADLK && !pthread_mutex_trylock(&recursive));
    CHECK(!pthread_mutex_unlock(&checked) && !pthread_rwlock_unlock(&exclusive) && !pthread_join(waiter, NULL));
    return passed();
}
