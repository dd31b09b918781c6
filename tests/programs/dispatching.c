/* Has the kernel turn its calls into SIGSYS on demand, as an emulator does. Exits 77 where nobody could tell. */
#include "check.h"
#include <sys/ptrace.h>

static char selector = SYSCALL_DISPATCH_FILTER_ALLOW;

static int can_be_asked(void) {
    uint64_t configuration[4];
    pid_t child = fork();
    if (!child) ptrace(PTRACE_TRACEME, 0, 0, 0), raise(SIGSTOP), _exit(0);
    CHECK(waitpid(child, NULL, WUNTRACED) == child);
    int answered = !ptrace(0x4211, child, sizeof configuration, configuration);
    CHECK(!kill(child, SIGKILL) && reap(child) == -SIGKILL);
    return answered;
}

int main(int argc, char **argv) {
    if (prctl(PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON, 0L, 0L, &selector)) return 77;
    if (argc > 1) return can_be_asked() ? 0 : 77;
    hold();
    return passed();
}
