/* The handshake of a self-checking program, through files in the directory where it started:
 *
 *     set up some state;  hold();  CHECK() the state;  return passed();
 *
 * hold() publishes a random number in "ready" and waits for "go"; checkpoints are taken there. passed() publishes the
 * same number in "verdict", which a program that started afresh could not, and waits for "end". While it waits, the
 * program removes "ping" as a sign of life. Include this file first.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            dprintf(2, "%s:%d: failed: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno); \
            _exit(1); \
        } \
    } while (0)

#define PAGE ((size_t)getpagesize())

static char nonce[20];

static inline void publish(const char *name) {
    int fd = open("publishing", O_WRONLY | O_CREAT | O_TRUNC, 0644);
    CHECK(write(fd, nonce, strlen(nonce)) > 0 && !close(fd) && !rename("publishing", name));
}

static inline void await_file(const char *name) {
    while (access(name, F_OK)) {
        unlink("ping");
        usleep(3000);
    }
}

static inline void announce(void) {
    unsigned long value;
    CHECK(getrandom(&value, sizeof value, 0) == sizeof value);
    snprintf(nonce, sizeof nonce, "%lx", value);
    publish("ready");
}

static inline void hold(void) {
    announce();
    await_file("go");
}

static inline int passed(void) {
    publish("verdict");
    await_file("end");
    return 0;
}

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static inline pthread_t start_thread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, body, argument));
    return thread;
}

/* Maps anonymous memory; `flags` has MAP_PRIVATE or MAP_SHARED. */
static inline char *map(size_t size, int flags) {
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

static inline int filled(const char *start, int byte, size_t size) {
    return start[0] == (char)byte && !memcmp(start, start + 1, size - 1);
}

/* Reads a small file into `text`, ends it with a zero and returns its length. */
static inline size_t slurp(const char *path, char *text, size_t room) {
    int fd = open(path, O_RDONLY);
    size_t size = 0;
    CHECK(fd >= 0);
    for (ssize_t got; (got = read(fd, text + size, room - 1 - size)) > 0;) size += got;
    close(fd);
    text[size] = 0;
    return size;
}

/* Waits for a child and returns its exit status, or minus the signal that killed it. */
static inline int reap(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}
