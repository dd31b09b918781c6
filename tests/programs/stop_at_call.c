/* stop_at_call N COMMAND...: leaves the command stopped and untraced after its Nth system call (0 is the exec), prints
 * its pid, and exits with its status. Prints 0 if it makes fewer calls. */
#include "check.h"
#include <sys/ptrace.h>

int main(int argc, char **argv) {
    int status;
    pid_t child = fork();
    if (!child) {
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
        CHECK(!ptrace(PTRACE_TRACEME, 0, 0, 0));
        _exit(execv(argv[2], argv + 2));
    }
    CHECK(waitpid(child, &status, 0) == child);
    for (int stops = 2 * atoi(argv[1]); stops && WIFSTOPPED(status); stops--)
        CHECK(!ptrace(PTRACE_SYSCALL, child, 0, 0) && waitpid(child, &status, 0) == child);
    if (!WIFSTOPPED(status)) return !puts("0");
    CHECK(!kill(child, SIGSTOP) && !ptrace(PTRACE_DETACH, child, 0, 0));
    CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    dprintf(1, "%d\n", child);
    return reap(child);
}
