/* confine COMMAND...: runs it on a locked-down host, without namespaces, clone3, kcmp, pidfd_getfd or userfaultfd. */
#include "check.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>

static struct sock_filter code[32];
static unsigned short length;

static void emit(int operation, unsigned operand, int skip_if_false) {
    code[length++] = (struct sock_filter){operation, 0, skip_if_false, operand};
}

static void deny(int call, int error) {
    emit(BPF_JMP | BPF_JEQ, call, 1);
    emit(BPF_RET, SECCOMP_RET_ERRNO | error, 0);
}

int main(int argc, char **argv) {
    int namespaces = CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS;
    int forbidden[] = {SYS_unshare, SYS_setns, SYS_kcmp, SYS_pidfd_getfd, SYS_userfaultfd};
    emit(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr), 0);
    for (size_t i = 0; i < sizeof forbidden / sizeof *forbidden; i++) deny(forbidden[i], EPERM);
    deny(SYS_clone3, ENOSYS); /* on which the C library falls back to clone, whose flags a filter can see */
    emit(BPF_JMP | BPF_JEQ, SYS_clone, 3);
    emit(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[0]), 0);
    emit(BPF_JMP | BPF_JSET, namespaces, 1);
    emit(BPF_RET, SECCOMP_RET_ERRNO | EPERM, 0);
    emit(BPF_RET, SECCOMP_RET_ALLOW, 0);
    CHECK(argc > 1 && !prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L));
    CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){length, code}));
    execvp(argv[1], argv + 1);
    perror(argv[1]);
    return 127;
}
