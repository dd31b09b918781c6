/* busy cpu|syscalls|forks|signals: does a fixed amount of one kind of work, and prints how many seconds it took. */
#include "check.h"

static volatile uint64_t sink;

static void on_signal(int number) { sink++; }

int main(int argc, char **argv) {
    CHECK(argc == 2);
    signal(SIGUSR1, on_signal);
    int zero = open("/dev/zero", O_RDONLY);
    sleep(1); /* ckpt loads the code for checkpoints once, early on; that is no cost between them */
    double start = now();
    if (!strcmp(argv[1], "cpu")) {
        uint64_t value = 1;
        for (long i = 0; i < 1000000000; i++) value = value * 6364136223846793005u + i;
        sink = value;
    } else if (!strcmp(argv[1], "syscalls")) {
        for (long i = 0; i < 3000000; i++) CHECK(read(zero, &(char){0}, 1) == 1);
    } else if (!strcmp(argv[1], "forks")) {
        for (long i = 0; i < 3000; i++) {
            pid_t child = fork();
            if (!child) _exit(0);
            CHECK(reap(child) == 0);
        }
    } else {
        for (long i = 0; i < 100000; i++) raise(SIGUSR1);
        CHECK(sink == 100000);
    }
    printf("%.6f\n", now() - start);
    return 0;
}
