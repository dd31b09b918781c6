/* A checkpoint leaves no child, signal or descriptor in the program. */
#include "check.h"

int main(void) {
    int open_before[256];
    sigset_t signals;
    sigfillset(&signals);
    sigprocmask(SIG_SETMASK, &signals, NULL);
    for (int fd = 0; fd < 256; fd++) open_before[fd] = fcntl(fd, F_GETFD);
    announce();
    do {
        CHECK(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD);
        unlink("ping");
        usleep(500);
    } while (access("go", F_OK));
    CHECK(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD);
    CHECK(sigtimedwait(&signals, NULL, &(struct timespec){0}) == -1);
    for (int fd = 0; fd < 256; fd++) CHECK(open_before[fd] == fcntl(fd, F_GETFD));
    return passed();
}
