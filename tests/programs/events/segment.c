/* segment [KEY]: a System V segment, attached twice here and once in a child, with a read-only page in the middle.
 * Without a key it is marked for removal at once; key 0 is private. Its id is left in "id". */
#include "check.h"
#include <sys/shm.h>

#define SIZE ((8 << 20) + 100)

int main(int argc, char **argv) {
    int key = argc > 1 ? atoi(argv[1]) : IPC_PRIVATE, id = shmget(key, SIZE, IPC_CREAT | IPC_EXCL | 0640), wake[2];
    char *memory = shmat(id, NULL, 0), *view = shmat(id, NULL, SHM_RDONLY), *copy = map(PAGE, MAP_PRIVATE), byte;
    CHECK(memory != (void *)-1 && !pipe(wake) && dprintf(creat("id", 0644), "%d", id) > 0);
    CHECK(argc > 1 || !shmctl(id, IPC_RMID, NULL));
    for (char *page = memory + 4 * PAGE; page < memory + SIZE - 2 * PAGE; page += PAGE) getrandom(page, PAGE, 0);
    memcpy(copy, memory + 4 * PAGE, PAGE);
    memory[SIZE - 1] = 9;
    pid_t child = fork();
    if (!child) return read(wake[0], &byte, 1), memory[0] = 5, 0;
    CHECK(!mprotect(memory + 4 * PAGE, PAGE, PROT_READ));
    hold();
    CHECK(filled(view, 0, 4 * PAGE) && !memcmp(view + 4 * PAGE, copy, PAGE) && view[SIZE - 1] == 9);
    CHECK(write(wake[1], "", 1) == 1 && !reap(child) && view[0] == 5);
    CHECK(getrandom(memory + 4 * PAGE, 1, 0) < 0 && mprotect(view, PAGE, PROT_WRITE) < 0);
    memory[SIZE - 1] = 10;
    CHECK(view[SIZE - 1] == 10 && !shmdt(memory) && msync(memory + 5 * PAGE, PAGE, MS_ASYNC) < 0);
    if (argc > 1) {
        struct shmid_ds status;
        CHECK(!shmctl(key ? shmget(key, 0, 0) : id, IPC_STAT, &status));
        CHECK(status.shm_segsz == SIZE && status.shm_perm.mode == 0640 && status.shm_nattch == 1);
    }
    return passed();
}
