/* The steps of check.py, in two MPI ranks that trade small and large messages. */
#include "check.h"
#include <mpi.h>

enum { COUNT = 1 << 16 };
static int rank;

static long work(long state) {
    static long sent[COUNT], received[COUNT];
    long sum = 0, total;
    for (int i = 0; i < COUNT; i++) sent[i] = (state + rank) * i % 1000003;
    MPI_Sendrecv(sent, COUNT, MPI_LONG, !rank, 0,
                 received, COUNT, MPI_LONG, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < COUNT; i++) sum += received[i];
    MPI_Allreduce(&sum, &total, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    return total;
}

static int exists(const char *name) {
    int found = !access(name, F_OK);
    MPI_Bcast(&found, 1, MPI_INT, 0, MPI_COMM_WORLD);
    return found;
}

int main(int argc, char **argv) {
    long state = 1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < 12; step++) {
        long result = work(state);
        if (step == 3 && !rank) close(creat("ready", 0644));
        while (step == 3 && !exists("go")) CHECK(work(state) == result);
        if (step == 8 && !rank) close(creat("overran", 0644));
        if (step == 8) await_file("end");
        state = result;
        if (!rank) dprintf(1, "%d %ld\n", step, state);
    }
    return MPI_Finalize();
}
