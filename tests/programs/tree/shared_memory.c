/* Shared memory is still shared, also in part and between two views, and private memory is still private. */
#include "check.h"
#include <semaphore.h>

int main(void) {
    char *shared = map(4 * PAGE, MAP_SHARED), *private = map(PAGE, MAP_PRIVATE);
    char *view = mremap(shared + PAGE, 0, PAGE, MREMAP_MAYMOVE);
    sem_t *turn = (sem_t *)map(PAGE, MAP_SHARED);
    CHECK(view != MAP_FAILED && !sem_init(turn, 1, 0));
    memset(shared, 1, 3 * PAGE);
    *private = 1;
    pid_t child = fork();
    if (!child) {
        CHECK(!munmap(shared, PAGE) && !sem_wait(turn));
        CHECK(shared[PAGE] == 2 && shared[2 * PAGE] == 1 && *private == 1);
        shared[3 * PAGE] = *private = 3;
        _exit(0);
    }
    CHECK(!munmap(shared + 2 * PAGE, PAGE));
    hold();
    *view = *private = 2;
    CHECK(!sem_post(turn) && reap(child) == 0);
    CHECK(filled(shared, 1, PAGE) && shared[3 * PAGE] == 3 && *private == 2);
    return passed();
}
