/* Anonymous pages stay anonymous and file pages stay the file's; pages that a fork would omit are saved. */
#include "check.h"

int main(void) {
    char *anonymous = map(PAGE, MAP_PRIVATE), *unforked = map(PAGE, MAP_PRIVATE), *wiped = map(PAGE, MAP_PRIVATE);
    CHECK(!madvise(unforked, PAGE, MADV_DONTFORK) && !madvise(wiped, PAGE, MADV_WIPEONFORK));
    memset(anonymous, 1, PAGE);
    memset(unforked, 2, PAGE);
    memset(wiped, 3, PAGE);
    int fd = open("backing", O_RDWR | O_CREAT, 0600);
    for (int i = 0; i < 3; i++) CHECK(write(fd, anonymous, PAGE) == (ssize_t)PAGE);
    char *file = mmap(NULL, 3 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    close(fd);
    memset(file, 0, PAGE);
    memset(file + PAGE, 4, PAGE);
    hold();
    CHECK(filled(anonymous, 1, PAGE) && filled(unforked, 2, PAGE) && filled(wiped, 3, PAGE));
    CHECK(filled(file, 0, PAGE) && filled(file + PAGE, 4, PAGE) && filled(file + 2 * PAGE, 1, PAGE));
    CHECK(!madvise(anonymous, PAGE, MADV_DONTNEED) && filled(anonymous, 0, PAGE));
    CHECK(!madvise(file, 3 * PAGE, MADV_DONTNEED) && filled(file, 1, 3 * PAGE));
    pid_t child = fork();
    if (!child) _exit(!filled(wiped, 0, PAGE) || !madvise(unforked, PAGE, MADV_NORMAL));
    CHECK(reap(child) == 0);
    return passed();
}
