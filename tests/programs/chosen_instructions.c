/* After the checkpoint, uses what was chosen for the first CPU: glibc's memcpy, libgcc's atomics, and a return
 * address that was pushed there. */
#include "check.h"

int main(void) {
    static char from[100] = "text", to[100];
    static int count;
    volatile size_t size = sizeof from;
    hold();
    CHECK(!strcmp(memcpy(to, from, size), "text") && __atomic_add_fetch(&count, 1, __ATOMIC_SEQ_CST) == 1);
    CHECK(!passed());
    return count - 1;
}
