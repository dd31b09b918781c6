/* A signalfd keeps its mask and what is pending, and still wakes a child that waits for it in epoll. */
#include "check.h"
#include <sys/epoll.h>
#include <sys/signalfd.h>

static int reader(int number) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    CHECK(!sigprocmask(SIG_BLOCK, &set, NULL));
    return signalfd(-1, &set, SFD_NONBLOCK);
}

static int watching(int fd) {
    int set = epoll_create1(0);
    CHECK(!epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.u64 = 0xFEDCBA9876543210}}));
    return set;
}

static struct signalfd_siginfo next(int set, int fd) {
    struct epoll_event event;
    struct signalfd_siginfo info;
    CHECK(epoll_wait(set, &event, 1, -1) == 1 && event.data.u64 == 0xFEDCBA9876543210);
    CHECK(read(fd, &info, sizeof info) == sizeof info);
    return info;
}

int main(void) {
    int ready[2], hangups = reader(SIGHUP);
    char byte;
    CHECK(!pipe(ready));
    pid_t child = fork();
    if (!child) {
        int set = watching(hangups);
        write(ready[1], "", 1);
        return next(set, hangups).ssi_signo;
    }
    int queued = reader(SIGRTMIN), set = watching(queued);
    CHECK(!sigqueue(getpid(), SIGRTMIN, (union sigval){42}) && read(ready[0], &byte, 1) == 1);
    hold();
    CHECK(read(hangups, &(struct signalfd_siginfo){0}, sizeof(struct signalfd_siginfo)) < 0 && errno == EAGAIN);
    CHECK(next(set, queued).ssi_int == 42);
    CHECK(!kill(child, SIGHUP) && reap(child) == SIGHUP);
    return passed();
}
