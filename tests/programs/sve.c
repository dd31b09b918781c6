/* On aarch64, a thread keeps its own SVE vector length and the whole of its vector and predicate registers. */
#include "check.h"

enum { LENGTH = 48 }; /* bytes: neither the default nor the 16 that the older registers overlay */
static volatile int running, stop;

#define VECTORS "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31"
#define PREDICATES "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15"
#define MOVE(instruction, place) \
    ".irp n," VECTORS "\n" instruction " z\\n, [%[" place "], #\\n, mul vl]\n.endr\n" \
    ".irp n," PREDICATES "\n" instruction " p\\n, [%[" place "_p], #\\n, mul vl]\n.endr\n"

static void *spin(void *unused) {
    static struct {
        char vectors[32 * LENGTH], predicates[16 * LENGTH / 8];
    } before, after;
    CHECK(prctl(PR_SVE_SET_VL, LENGTH) == LENGTH);
    for (size_t i = 0; i < sizeof before; i++) ((char *)&before)[i] = i % 251;
    /* No system call may come between the loads and the stores: it would clear the upper parts. */
    __asm__ volatile(MOVE("ldr", "in") "str %w[one], [%[running]]\n"
                     "1: ldr w9, [%[stop]]\ncbz w9, 1b\n" MOVE("str", "out")
                     :
                     : [in] "r"(before.vectors), [in_p] "r"(before.predicates), [out] "r"(after.vectors),
                       [out_p] "r"(after.predicates), [one] "r"(1), [running] "r"(&running), [stop] "r"(&stop)
                     : "x9", "memory", "v8", "v9", "v10", "v11", "v12", "v13", "v14", "v15");
    CHECK(prctl(PR_SVE_GET_VL) == LENGTH && !memcmp(&before, &after, sizeof before));
    return unused;
}

int main(void) {
    pthread_t thread = start_thread(spin, NULL);
    while (!running) sched_yield();
    hold();
    stop = 1;
    CHECK(!pthread_join(thread, NULL));
    return passed();
}
