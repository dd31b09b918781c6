/* named_memory NAME: two processes share an object in /dev/shm, 16 MiB that do not compress, and a named semaphore. */
#include "check.h"
#include <semaphore.h>

enum { SIZE = 16 << 20 };

static char *attach(const char *name, int flags) {
    int fd = shm_open(name, O_RDWR | flags, 0600);
    CHECK(fd >= 0 && !ftruncate(fd, SIZE));
    char *memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    return memory;
}

int main(int argc, char **argv) {
    char *memory = attach(argv[1], O_CREAT | O_EXCL), *anonymous = map(SIZE, MAP_SHARED);
    sem_t *turn = sem_open(argv[1], O_CREAT | O_EXCL, 0600, 0);
    CHECK(turn != SEM_FAILED);
    for (int i = 1; i < SIZE; i++) memory[i] = anonymous[i] = random();
    pid_t child = fork();
    if (!child) {
        CHECK(!memcmp(memory, anonymous, SIZE) && !sem_wait(turn) && !memcmp(memory, anonymous, SIZE));
        *memory = 1;
        _exit(0);
    }
    hold();
    CHECK(!*memory && !sem_post(turn) && reap(child) == 0);
    CHECK(*memory == 1 && *attach(argv[1], 0) == 1);
    return passed();
}
