/* Heat spreads through a plate, in four threads that meet at a barrier.
 *
 *     cc -O2 -pthread heat.c -o heat && ckpt run --interval 10s ./heat 1000000
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIDE = 402, THREADS = 4, ROWS = (SIDE - 2) / THREADS };

static double plates[2][SIDE][SIDE];
static pthread_barrier_t barrier;
static long steps = 20000;

static void *relax(void *argument) {
    long first = 1 + (long)argument * ROWS;
    for (long step = 1; step <= steps; step++) {
        double(*old)[SIDE] = plates[step % 2], (*new)[SIDE] = plates[1 - step % 2];
        for (long y = first; y < first + ROWS; y++)
            for (long x = 1; x < SIDE - 1; x++)
                new[y][x] = (old[y - 1][x] + old[y + 1][x] + old[y][x - 1] + old[y][x + 1]) / 4;
        pthread_barrier_wait(&barrier);
        if (first == 1 && step % 500 == 0) {
            printf("step %ld: %.12f degrees\n", step, new[20][SIDE / 2]);
            fflush(stdout);
        }
    }
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t threads[THREADS];
    if (argc > 1) steps = atol(argv[1]);
    for (int y = 0; y < SIDE; y++)
        for (int x = 0; x < SIDE; x++) plates[0][y][x] = plates[1][y][x] = y ? 20 : 100;
    pthread_barrier_init(&barrier, NULL, THREADS);
    for (long i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, relax, (void *)i);
    for (long i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    return 0;
}
