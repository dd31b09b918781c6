/* After a restart, every new process and thread has an id of its own, which it and its parent agree on. */
#include "check.h"
#include <spawn.h>

enum { OLD = 12, NEW = 150 };
static pid_t old[OLD];
static pthread_mutex_t mutex = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;

static void check_new(pid_t id) {
    for (int i = 0; i < OLD; i++) CHECK(id != old[i]);
}

static void *thread(void *unused) {
    CHECK(!pthread_mutex_lock(&mutex) && mutex.__data.__owner == gettid() && !pthread_mutex_unlock(&mutex));
    check_new(gettid());
    CHECK(gettid() != getpid() && !pthread_kill(pthread_self(), 0));
    return unused;
}

int main(int argc, char **argv) {
    if (argc > 1) return getpid() % 100;
    for (int i = 0; i < 40; i++) pthread_join(start_thread(thread, NULL), NULL);
    for (int i = 0; i < OLD; i++)
        if (!(old[i] = fork())) _exit(pause());
    hold();
    for (int i = 0; i < NEW; i++) {
        pid_t child = 0;
        if (i % 3 == 0) {
            CHECK(!pthread_join(start_thread(thread, NULL), NULL));
            continue;
        }
        if (i % 3 == 1) CHECK(!posix_spawn(&child, argv[0], NULL, NULL, (char *[]){argv[0], "child", NULL}, environ));
        else if (!(child = fork())) _exit(pthread_mutex_lock(&mutex) || mutex.__data.__owner != getpid() ? 111 : getpid() % 100);
        check_new(child);
        CHECK(reap(child) == child % 100);
    }
    for (int i = 0; i < OLD; i++) CHECK(!kill(old[i], SIGTERM) && reap(old[i]) == -SIGTERM);
    return passed();
}
