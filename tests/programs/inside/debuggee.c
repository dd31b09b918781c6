/* Three threads and a child, each in a function of its own, and a word in every kind of memory, for gdb to find. */
// cflags: -g -O0
#include "check.h"
#include <sys/shm.h>

char *heap, *shared, *segment, *mapped, *sparse;
__thread int local;
static pthread_barrier_t all;

static void *first_worker(void *unused) {
    local = 111;
    pthread_barrier_wait(&all);
    for (;;) pause();
}

static void *second_worker(void *unused) {
    pthread_barrier_wait(&all);
    for (;;) sleep(1000);
}

static void in_child(int ready) {
    strcpy(heap, "child's heap");
    write(ready, "", 1);
    for (;;) pause();
}

int main(void) {
    int file = open("mapped", O_RDWR | O_CREAT, 0644), ready[2], id = shmget(IPC_PRIVATE, PAGE, 0600);
    CHECK(pwrite(file, "from the file", 14, 2 * PAGE) == 14 && !ftruncate(file, 3 * PAGE) && !pipe(ready));
    mapped = mmap(NULL, 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, PAGE);
    strcpy(mapped, "private copy");
    strcpy(heap = malloc(32), "parent's heap");
    strcpy(shared = map(1 << 20, MAP_SHARED) + 70000, "shared memory");
    strcpy(segment = shmat(id, NULL, 0), "System V");
    CHECK(!shmctl(id, IPC_RMID, NULL));
    strcpy(sparse = map(1L << 36, MAP_PRIVATE | MAP_NORESERVE) + (1L << 35), "far out");
    if (!fork()) in_child(ready[1]);
    read(ready[0], &(char){0}, 1);
    pthread_barrier_init(&all, NULL, 3);
    start_thread(first_worker, NULL);
    start_thread(second_worker, NULL);
    pthread_barrier_wait(&all);
    hold();
}
