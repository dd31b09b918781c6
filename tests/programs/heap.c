/* heap [MIB [COMMAND...]]: holds a heap that does not compress, in a huge sparse mapping; at the end runs COMMAND.
 * Each ping changes one page. */
#include "check.h"

static uint64_t scramble(uint64_t value) {
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

int main(int argc, char **argv) {
    size_t words = (argc > 1 ? atol(argv[1]) : 1) << 17, pings = 0, stride = 1 << 13;
    uint64_t *heap = (uint64_t *)map(64UL << 30, MAP_PRIVATE | MAP_NORESERVE);
    for (size_t i = 0; i < words; i++) heap[i] = scramble(i);
    memset(heap + words, 0, words * 8);
    for (announce(); access("go", F_OK); usleep(3000))
        if (!access("ping", F_OK)) {
            if (pings < words / stride) heap[pings++ * stride]++;
            unlink("ping");
        }
    for (size_t i = 0; i < words; i++) CHECK(heap[i] == scramble(i) + (i % stride == 0 && i / stride < pings));
    CHECK(filled((char *)(heap + words), 0, words * 8) && !heap[4UL << 30]);
    dprintf(1, "%zu\n", pings);
    passed();
    return argc > 2 ? execvp(argv[2], argv + 2) : 0;
}
