/* At each ping, changes memory in ways that store nothing to it: an increment must notice them all. */
#include "check.h"

enum { SIZE = 1 << 18 };

int main(void) {
    char *dropped = map(SIZE, MAP_PRIVATE), *remapped = map(SIZE, MAP_PRIVATE), *read_into = map(SIZE, MAP_PRIVATE);
    char *moving = map(SIZE, MAP_PRIVATE), *target = map(SIZE, MAP_PRIVATE), *shared = map(SIZE, MAP_SHARED);
    char *all[] = {dropped, remapped, read_into, moving, target, shared};
    int zero = open("/dev/zero", O_RDONLY), pings = 0;
    for (int i = 0; i < 6; i++) memset(all[i], i + 1, SIZE);
    for (announce(); access("go", F_OK); usleep(3000)) {
        if (access("ping", F_OK)) continue;
        if (++pings == 2) {
            CHECK(!madvise(dropped, SIZE, MADV_DONTNEED) && read(zero, read_into, SIZE) == SIZE);
            int afresh = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
            CHECK(mmap(remapped, SIZE, PROT_READ | PROT_WRITE, afresh, -1, 0) == remapped);
            CHECK(mremap(moving, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target);
            pid_t child = fork();
            if (!child) _exit(!memset(shared, 9, SIZE));
            CHECK(reap(child) == 0);
        }
        unlink("ping");
    }
    CHECK(filled(dropped, 0, SIZE) && filled(remapped, 0, SIZE) && filled(read_into, 0, SIZE));
    CHECK(filled(target, 4, SIZE) && filled(shared, 9, SIZE));
    return passed();
}
