/* A job like the one that broke Condor's checkpointer: a heap of 1.76 GB with an unmapped hole 745,472 bytes in.
 * A checkpointer that takes the heap for one readable range fails at the hole.
 *
 *     cc -O2 big_heap.c -o big_heap && ckpt run ./big_heap
 *
 * It checks the heap at each line of input, and ends with the input.
 */
#include <err.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define HEAP_SIZE 1760000000UL
#define HOLE_OFFSET 745472UL

static uint64_t *heap;
static size_t hole_start, hole_end; /* in words */

/* Records of four words, one of which does not compress. */
static uint64_t word_at(size_t index) { return index % 4 ? index % 4 : index * 0x9e3779b97f4a7c15; }

static size_t after(size_t index) { return index + 1 == hole_start ? hole_end : index + 1; }

int main(void) {
    size_t page = getpagesize(), words = HEAP_SIZE / sizeof *heap;
    sbrk(-(uintptr_t)sbrk(0) % page);
    if ((heap = sbrk(HEAP_SIZE)) == (void *)-1) err(1, "sbrk");
    hole_start = HOLE_OFFSET / page * page / sizeof *heap;
    hole_end = hole_start + page / sizeof *heap;
    if (munmap(heap + hole_start, page)) err(1, "munmap");

    for (size_t i = 0; i < words; i = after(i)) heap[i] = word_at(i);
    dprintf(STDOUT_FILENO, "filled %lu bytes; press Enter to check them\n", HEAP_SIZE);

    for (int key; (key = getchar()) != EOF;) {
        if (key != '\n') continue;
        for (size_t i = 0; i < words; i = after(i))
            if (heap[i] != word_at(i)) errx(1, "word %zu has changed", i);
        if (!msync(heap + hole_start, page, MS_ASYNC)) errx(1, "the hole has been mapped");
        dprintf(STDOUT_FILENO, "the heap is intact, and the hole is still there\n");
    }
    return 0;
}
