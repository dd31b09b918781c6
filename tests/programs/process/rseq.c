/* The kernel still updates the thread's restartable-sequence area. */
#include "check.h"
#include <linux/rseq.h>

static struct rseq area;

int main(void) {
    cpu_set_t allowed, one;
    /* Since 2.35 the C library has registered an area already, and sched_getcpu reads it. */
    int own = !syscall(SYS_rseq, &area, 32, 0, 0x53053053);
    hold();
    CHECK(syscall(SYS_rseq, &area, 32, 0, 0x53053053) == -1);
    CHECK(!sched_getaffinity(0, sizeof allowed, &allowed));
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed)) {
            CPU_ZERO(&one);
            CPU_SET(cpu, &one);
            CHECK(!sched_setaffinity(0, sizeof one, &one));
            CHECK((own ? (int)*(volatile unsigned *)&area.cpu_id : sched_getcpu()) == cpu);
        }
    return passed();
}
