/* Pages keep their protection and their data, also where they cannot be read; holes stay holes. */
#include "check.h"
#include <setjmp.h>

static sigjmp_buf escape;

static void on_fault(int number) { siglongjmp(escape, number); }

static int faults(volatile char *address, int writing) {
    int number = sigsetjmp(escape, 1);
    if (number) return number;
    char value = *address;
    if (writing) *address = value;
    return 0;
}

static int answer(void) { return 42; }

int main(void) {
    signal(SIGSEGV, on_fault);
    signal(SIGBUS, on_fault);
    char *pages = map(6 * PAGE, MAP_PRIVATE), *hidden = pages + PAGE, *hole = pages + 3 * PAGE;
    char *constant = pages + 4 * PAGE, *code = pages + 5 * PAGE;
    int fd = open("short", O_RDWR | O_CREAT, 0600);
    CHECK(write(fd, "abc", 3) == 3);
    char *file = mmap(NULL, 4 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    file[0] = 'X';
    memset(pages, 7, 5 * PAGE);
    memcpy(code, answer, 32);
    __builtin___clear_cache(code, code + 32);
    CHECK(!mprotect(hidden, PAGE, PROT_NONE) && !mprotect(constant, PAGE, PROT_READ));
    CHECK(!mprotect(code, PAGE, PROT_READ | PROT_EXEC) && !munmap(hole, PAGE));
    hold();
    CHECK(!faults(pages, 1) && faults(hidden, 0) == SIGSEGV);
    CHECK(madvise(hole, PAGE, MADV_NORMAL) && errno == ENOMEM);
    CHECK(filled(constant, 7, PAGE) && faults(constant, 1) == SIGSEGV);
    CHECK(((int (*)(void))code)() == 42);
    CHECK(!mprotect(hidden, PAGE, PROT_READ) && filled(pages, 7, 3 * PAGE));
    CHECK(!strcmp(file, "Xbc") && faults(file + 2 * PAGE, 0) == SIGBUS);
    return passed();
}
