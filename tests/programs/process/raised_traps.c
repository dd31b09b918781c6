/* Threads that keep sending themselves SIGTRAP, which ckpt's own calls end with too, get each one. */
#include "check.h"

static __thread volatile long caught;
static volatile int done;

static void count(int number) { caught++; }

static void *raise_traps(void *unused) {
    for (long raised = 1; !done; raised++) CHECK(!raise(SIGTRAP) && caught == raised);
    return unused;
}

int main(void) {
    pthread_t threads[8];
    signal(SIGTRAP, count);
    for (int i = 0; i < 8; i++) threads[i] = start_thread(raise_traps, NULL);
    hold();
    done = 1;
    for (int i = 0; i < 8; i++) CHECK(!pthread_join(threads[i], NULL));
    return passed();
}
