/* Forks, execs and starts threads without rest, and accounts for each of them. */
#include "check.h"
#include <spawn.h>

static volatile int stop;

static void *echo(void *argument) { return argument; }

static void *start_threads(void *unused) {
    void *result;
    for (long i = 0; !stop; i++) CHECK(!pthread_join(start_thread(echo, (void *)i), &result) && result == (void *)i);
    return unused;
}

static void *start_processes(void *self) {
    char *arguments[] = {self, "child", NULL};
    for (int i = 0; !stop; i++) {
        pid_t child = 0;
        if (i % 3 == 0) CHECK(!posix_spawn(&child, self, NULL, NULL, arguments, environ));
        else if (!(child = fork())) _exit(i % 3 == 1 ? execv(self, arguments) : 7);
        CHECK(child > 0 && reap(child) == 7);
    }
    return NULL;
}

int main(int argc, char **argv) {
    if (argc > 1) return 7;
    nice(10); /* leave the processors to ckpt and to the other tests */
    pthread_t threads[] = {start_thread(start_threads, NULL), start_thread(start_processes, argv[0])};
    hold();
    stop = 1;
    CHECK(!pthread_join(threads[0], NULL) && !pthread_join(threads[1], NULL));
    CHECK(wait(NULL) == -1 && errno == ECHILD);
    return passed();
}
