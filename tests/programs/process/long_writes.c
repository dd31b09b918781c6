/* A blocking write to a pipe that is partly done is not cut short, and repeats nothing. */
#include "check.h"
#include <sys/ioctl.h>
#include <sys/uio.h>

enum { SIZE = 4 << 20 };
static int ends[2][2];
static char data[SIZE], received[SIZE];

static void *write_once(void *gathered) {
    struct iovec parts[] = {{data, 1000}, {data + 1000, SIZE - 2000}, {data + SIZE - 1000, 1000}};
    CHECK((gathered ? writev(ends[1][1], parts, 3) : write(ends[0][1], data, SIZE)) == SIZE);
    close(ends[!!gathered][1]);
    return NULL;
}

int main(void) {
    for (int i = 0; i < SIZE; i++) data[i] = i % 251;
    for (long i = 0; i < 2; i++) {
        CHECK(!pipe(ends[i]));
        start_thread(write_once, (void *)i);
        for (int queued = 0; !queued; sched_yield()) ioctl(ends[i][0], FIONREAD, &queued);
    }
    hold();
    for (int i = 0; i < 2; i++) {
        FILE *pipe = fdopen(ends[i][0], "r");
        CHECK(fread(received, 1, SIZE, pipe) == SIZE && fgetc(pipe) == EOF && !memcmp(data, received, SIZE));
    }
    return passed();
}
