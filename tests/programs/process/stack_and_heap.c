/* The stack and the program break go on growing from where they were. */
#include "check.h"

static int descend(int depth, void (*bottom)(void)) {
    volatile char frame[1024];
    frame[0] = frame[1023] = depth;
    if (depth) descend(depth - 1, bottom);
    else bottom();
    CHECK(frame[0] == (char)depth && frame[1023] == (char)depth);
    return frame[0];
}

int main(void) {
    char *heap = sbrk(100001);
    memset(heap, 5, 100001);
    descend(500, hold);
    descend(5000, (void (*)(void))sched_yield);
    CHECK((char *)syscall(SYS_brk, 0) == heap + 100001);
    CHECK(sbrk(1 << 22) == heap + 100001);
    memset(heap + 100001, 5, 1 << 22);
    CHECK(filled(heap, 5, 100001 + (1 << 22)));
    CHECK(!brk(heap) && (char *)syscall(SYS_brk, 0) == heap);
    return passed();
}
