/* semaphores KEY: a System V set with a waiter, and with what two processes would undo. Its id is left in "id". */
#include "check.h"
#include <sys/sem.h>

static int set;

static void change(int index, int by, int flags) { CHECK(!semop(set, &(struct sembuf){index, by, flags}, 1)); }

static int has(int first, int second, int third) {
    unsigned short values[4];
    return !semctl(set, 0, GETALL, values) && values[0] == first && values[1] == second && values[2] == third;
}

int main(int argc, char **argv) {
    set = semget(atoi(argv[1]), 4, IPC_CREAT | IPC_EXCL | 0640);
    CHECK(dprintf(creat("id", 0644), "%d", set) > 0 && !semctl(set, 0, SETALL, (unsigned short[]){1, 32767, 5, 0}));
    pid_t child = fork();
    if (!child) {
        change(0, -1, SEM_UNDO), change(1, -20000, SEM_UNDO), change(2, 30000, SEM_UNDO), change(3, -1, 0);
        return 0;
    }
    while (semctl(set, 3, GETNCNT) < 1) sched_yield();
    hold();
    CHECK(has(0, 12767, 30005));
    change(3, 1, 0);
    CHECK(!reap(child) && has(1, 32767, 5));
    return passed();
}
