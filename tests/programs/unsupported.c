/* A parent and a child each hold a userfaultfd, as descriptors 17 and 23, until "go".
 * With an argument, only finds out whether the host has them. */
#include "check.h"
#include <linux/userfaultfd.h>

static void open_as(int number) {
    int fd = syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
    CHECK(dup2(fd, number) == number && !close(fd));
}

int main(int argc, char **argv) {
    prctl(PR_SET_NAME, "odd\033[2Jname");
    open_as(23);
    if (argc > 1) return 0;
    pid_t child = fork();
    if (!child) pause();
    close(23);
    open_as(17);
    hold();
    CHECK(!close(17) && !kill(child, SIGKILL) && reap(child) == -SIGKILL);
    return passed();
}
