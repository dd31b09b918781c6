/* A process whose main thread has exited. */
#include "check.h"

static pthread_t first;

static void *survive(void *unused) {
    pid_t pid = getpid(), tid = gettid();
    int ends[2];
    char byte;
    CHECK(!pthread_join(first, NULL) && !pipe(ends) && write(ends[1], "x", 1) == 1);
    hold();
    CHECK(getpid() == pid && gettid() == tid && pid != tid);
    CHECK(read(ends[0], &byte, 1) == 1 && byte == 'x');
    passed();
    return unused; /* the last thread's end is the process's */
}

int main(void) {
    first = pthread_self();
    start_thread(survive, NULL);
    pthread_exit(NULL);
}
