/* lives STEP...: makes the calls of ckpt.h that its arguments name, and prints each result. Also valid C++.
 *
 * handler and blocked give SIGURG a use first; at the end it must have been left alone. wait ends when "go" exists.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <ckpt.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static volatile sig_atomic_t handled;

static void count(int number) { handled += number == SIGURG; }

static void say(enum ckpt_result result) {
    const char *names[] = {"FAILED", "ABSENT", "CONTINUED", "RESUMED"};
    dprintf(1, "%s\n", names[result - CKPT_FAILED]);
}

static void *checkpoint(void *unused) {
    errno = EDOM;
    enum ckpt_result result = ckpt_checkpoint();
    if (errno == EDOM) say(result);
    return unused;
}

int main(int argc, char **argv) {
    pthread_t thread = pthread_self();
    sigset_t urgent, mask;
    int blocked = 0;
    sigemptyset(&urgent);
    sigaddset(&urgent, SIGURG);
    for (int at = 1; at < argc; at++) {
        const char *step = argv[at];
        if (!strcmp(step, "now")) checkpoint(NULL);
        if (!strcmp(step, "exit")) say(ckpt_checkpoint_and_exit());
        if (!strcmp(step, "hold")) ckpt_hold();
        if (!strcmp(step, "release")) ckpt_release();
        if (!strcmp(step, "thread")) pthread_create(&thread, NULL, checkpoint, NULL);
        if (!strcmp(step, "join")) pthread_join(thread, NULL);
        if (!strcmp(step, "handler")) signal(SIGURG, count);
        if (!strcmp(step, "blocked")) {
            blocked = !pthread_sigmask(SIG_BLOCK, &urgent, NULL);
            raise(SIGURG);
            kill(getpid(), SIGURG);
        }
        if (!strcmp(step, "wait")) {
            dprintf(1, "waiting\n");
            while (access("go", F_OK)) usleep(3000);
        }
    }
    const struct timespec at_once = {0, 0};
    int pending = 0;
    pthread_sigmask(SIG_BLOCK, NULL, &mask);
    while (sigtimedwait(&urgent, NULL, &at_once) == SIGURG) pending++;
    return handled || sigismember(&mask, SIGURG) != blocked || pending != 2 * blocked;
}
