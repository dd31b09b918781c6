/* A parent that is nearly always suspended in vfork shares its memory with the child and sees each child end. */
#include "check.h"

static volatile int shared;

int main(void) {
    announce();
    for (int round = 1; access("go", F_OK); round++) {
        pid_t child = vfork();
        if (!child) {
            usleep(20000);
            shared = round;
            execl("/bin/sh", "sh", "-c", "exit 7", NULL);
            _exit(1);
        }
        CHECK(shared == round && reap(child) == 7);
        unlink("ping");
    }
    return passed();
}
