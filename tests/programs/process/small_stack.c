/* A coroutine that waits on a stack of 2 KiB, as in Go, keeps the data that lies just below it. */
// cflags: -Wl,-z,now
#include "check.h"
#include <ucontext.h>

enum { NEIGHBOUR = 1 << 15, STACK = 2048 };
static char arena[NEIGHBOUR + STACK] __attribute__((aligned(64))), byte;
static int ends[2];
static volatile int inside;

static void wait_for_byte(void) {
    inside = 1;
    syscall(SYS_read, ends[0], &byte, 1);
}

static void *body(void *unused) {
    ucontext_t outer, inner;
    getcontext(&inner);
    inner.uc_stack = (stack_t){.ss_sp = arena + NEIGHBOUR, .ss_size = STACK};
    inner.uc_link = &outer;
    makecontext(&inner, wait_for_byte, 0);
    swapcontext(&outer, &inner);
    return unused;
}

int main(void) {
    memset(arena, 0x5a, NEIGHBOUR);
    CHECK(!pipe(ends));
    pthread_t thread = start_thread(body, NULL);
    while (!inside) sched_yield();
    hold();
    CHECK(write(ends[1], "x", 1) == 1 && !pthread_join(thread, NULL));
    CHECK(byte == 'x' && filled(arena, 0x5a, NEIGHBOUR));
    return passed();
}
