/* Watches keep their numbers and masks, on files that the job does not have open too. Rolling "log" back makes no
 * event. An instance with unread events has those, or after a restart an overflow in their place. */
#include "check.h"
#include <sys/inotify.h>

static void touch(const char *path) { CHECK(!close(open(path, O_WRONLY | O_CREAT, 0644))); }

static struct inotify_event *next(int fd) {
    static struct inotify_event events[64];
    events[0] = (struct inotify_event){0};
    ssize_t size = read(fd, events, sizeof events);
    CHECK(size < 0 || size == sizeof *events + events->len);
    return events;
}

static int is_next(int fd, int watch, uint32_t mask) {
    struct inotify_event *event = next(fd);
    return event->wd == watch && event->mask == mask;
}

int main(void) {
    int fd = inotify_init1(IN_NONBLOCK), behind = inotify_init1(IN_NONBLOCK);
    int log = open("log", O_WRONLY | O_CREAT | O_APPEND, 0644), nameless = open("nameless", O_RDWR | O_CREAT, 0644);
    CHECK(!mkdir("deep", 0755) && !mkdir("deep/er", 0755) && !mkdir("../beside", 0755) && !symlink("nowhere", "link"));
    touch("deep/er/file");
    CHECK(!inotify_rm_watch(fd, inotify_add_watch(fd, "deep", IN_CREATE)) && next(fd)->mask == IN_IGNORED);
    int file = inotify_add_watch(fd, "deep/er/file", IN_CLOSE_WRITE);
    int beside = inotify_add_watch(fd, "../beside", IN_CREATE), logged = inotify_add_watch(fd, "log", IN_MODIFY);
    int link = inotify_add_watch(fd, "link", IN_ATTRIB | IN_DONT_FOLLOW);
    int unnamed = inotify_add_watch(fd, "nameless", IN_MODIFY), late = inotify_add_watch(behind, "log", IN_MODIFY);
    CHECK(file == 2 && !unlink("nameless") && write(log, "before", 6) == 6 && is_next(fd, logged, IN_MODIFY));
    hold();
    CHECK(is_next(fd, 0, 0));
    struct inotify_event first = *next(behind);
    CHECK((first.wd == late && first.mask == IN_MODIFY) || (first.wd == -1 && first.mask == IN_Q_OVERFLOW));
    touch("deep/er/file");
    CHECK(is_next(fd, file, IN_CLOSE_WRITE));
    touch("../beside/new");
    CHECK(is_next(fd, beside, IN_CREATE) && !unlink("../beside/new"));
    CHECK(write(log, "after", 5) == 5 && is_next(fd, logged, IN_MODIFY) && is_next(behind, late, IN_MODIFY));
    CHECK(!utimensat(AT_FDCWD, "link", NULL, AT_SYMLINK_NOFOLLOW) && is_next(fd, link, IN_ATTRIB));
    CHECK(write(nameless, "x", 1) == 1 && is_next(fd, unnamed, IN_MODIFY));
    CHECK(inotify_add_watch(fd, "deep", IN_CREATE) > unnamed);
    return passed();
}
