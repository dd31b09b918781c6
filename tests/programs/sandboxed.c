/* Gives up new privileges, with an argument also a system call, and does not get them back. */
#include "check.h"
#include <linux/filter.h>
#include <linux/seccomp.h>

int main(int argc, char **argv) {
    struct sock_filter code[] = {
        {BPF_LD | BPF_W | BPF_ABS},
        {BPF_JMP | BPF_JEQ, 0, 1, SYS_sysinfo},
        {BPF_RET, 0, 0, SECCOMP_RET_ERRNO | EDOM},
        {BPF_RET, 0, 0, SECCOMP_RET_ALLOW},
    };
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L));
    if (argc > 1) CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, code}));
    hold();
    CHECK(prctl(PR_GET_NO_NEW_PRIVS, 0L, 0L, 0L, 0L) == 1);
    if (argc > 1) CHECK(syscall(SYS_sysinfo, NULL) == -1 && errno == EDOM);
    return passed();
}
