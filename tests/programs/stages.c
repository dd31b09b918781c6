/* A batch job that goes through three stages at a test's pace: stages CONTROL-DIRECTORY.
 *
 * After stage N it waits for go-N to appear there. It fails if it is ever started afresh a second time. It writes to
 * stdout, to a file that it keeps open, and to one file a stage that it closes. With -DMPI, the ranks also add up
 * their values at every step.
 */
#include "check.h"
#ifdef MPI
#include <mpi.h>
#endif

static char *in(const char *directory, const char *name, int number) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s-%d", directory, name, number);
    return path;
}

/* While it waits, it keeps reached-N a link to its working directory. */
static void await_test(const char *control, int stage) {
    char here[4096];
    while (access(in(control, "go", stage), F_OK)) {
        if (getcwd(here, sizeof here)) symlink(here, in(control, "reached", stage));
        usleep(10000);
    }
}

int main(int argc, char **argv) {
    int rank = 0;
#ifdef MPI
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#endif
    CHECK(argc == 2 && !mkdir(in(argv[1], "started", rank), 0777));
    FILE *kept = rank ? NULL : fopen("result-open", "w");
    uint64_t value = 1 + rank;
    for (int stage = 1; stage <= 3; stage++) {
        for (int step = 0; step < 100; step++) {
            value = value * 6364136223846793005u + 1442695040888963407u + rank;
#ifdef MPI
            MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
#endif
        }
        if (rank) continue;
        FILE *outputs[] = {stdout, kept, fopen(in(".", "result", stage), "w")};
        for (int i = 0; i < 3; i++)
            CHECK(fprintf(outputs[i], "stage %d: %lx\n", stage, value) > 0 && !fflush(outputs[i]));
        fclose(outputs[2]);
        await_test(argv[1], stage);
    }
#ifdef MPI
    MPI_Finalize();
#endif
    return 0;
}
