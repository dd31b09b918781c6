/* Counts in memory, in an appended log, in a file that it rewrites, and through a child, and checks at every step
 * that they all agree. Another thread stays blocked throughout. */
#include "check.h"

enum { WORDS = 1 << 19, STRIDE = 512 };
static long heap[WORDS];
static int down[2], up[2], idle[2];

static void *stay_blocked(void *unused) {
    char byte;
    CHECK(read(idle[0], &byte, 1) == 1);
    return unused;
}

int main(void) {
    long count = 0, seen;
    CHECK(!pipe(down) && !pipe(up) && !pipe(idle));
    pid_t child = fork();
    if (!child) {
        close(down[1]);
        for (; read(down[0], &seen, sizeof seen); count++) CHECK(seen == count && write(up[1], &seen, sizeof seen) > 0);
        return 0;
    }
    int log = open("log", O_RDWR | O_CREAT | O_APPEND, 0600), total = open("total", O_RDWR | O_CREAT, 0600);
    pthread_t thread = start_thread(stay_blocked, NULL);
    CHECK(pwrite(total, &count, sizeof count, 0) > 0);
    for (announce(); access("go", F_OK); usleep(300)) {
        CHECK(lseek(log, 0, SEEK_END) == count * (long)sizeof count);
        CHECK(pread(total, &seen, sizeof seen, 0) > 0 && seen == count);
        for (int i = 0; i < WORDS; i += STRIDE) CHECK(heap[i]++ == count);
        CHECK(write(down[1], &count, sizeof count) > 0 && read(up[0], &seen, sizeof seen) > 0 && seen == count);
        CHECK(write(log, &count, sizeof count) > 0);
        count++;
        CHECK(pwrite(total, &count, sizeof count, 0) > 0);
        unlink("ping");
    }
    for (long i = 0; i < count; i++) CHECK(pread(log, &seen, sizeof seen, i * sizeof seen) > 0 && seen == i);
    CHECK(write(idle[1], "", 1) == 1 && !pthread_join(thread, NULL) && !close(down[1]) && reap(child) == 0);
    return passed();
}
