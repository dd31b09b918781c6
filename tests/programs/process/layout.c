/* Every mapping keeps its place, protection, name, offset and VmFlags, and no other appears. */
#include "check.h"

struct mapping {
    unsigned long start, end, offset;
    char rights[5], name[256], flags[128];
};

static struct mapping before[256], after[256];

static int survey(struct mapping *all) {
    static char text[1 << 18];
    int count = 0;
    slurp("/proc/self/smaps", text, sizeof text);
    for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n")) {
        struct mapping *one = all + count;
        if (!strncmp(line, "VmFlags:", 8)) {
            for (const char *flag = "rd wr ex sh gd nr lo lf dc wf dd hg nh sr rr "; *flag; flag += 3)
                if (memmem(line, strlen(line), flag, 3)) strncat(one->flags, flag, 3);
            count++;
        } else if (*line < 'A' || *line > 'Z')
            sscanf(line, "%lx-%lx %4s %lx %*s %*s %255[^\n]", &one->start, &one->end, one->rights, &one->offset,
                   one->name);
    }
    return count;
}

/* Neighbours may have been merged or split, so compare at an address. */
static void find_in(struct mapping *all, int count, struct mapping *one, unsigned long address) {
    for (struct mapping *other = all; other < all + count; other++)
        if (other->start <= address && address < other->end) {
            if (!strcmp(one->rights, other->rights) && !strcmp(one->flags, other->flags) &&
                !strcmp(one->name, other->name) &&
                (*one->name != '/' || one->offset - one->start == other->offset - other->start))
                return;
            dprintf(2, "one has  %lx %s %s %s\n", other->start, other->rights, other->flags, other->name);
        }
    dprintf(2, "%s %lx %s %s %s\n", all == after ? "was" : "is now", one->start, one->rights, one->flags, one->name);
    CHECK(!"the same mapping");
}

int main(void) {
    int advice[] = {MADV_DONTFORK,   MADV_WIPEONFORK, MADV_DONTDUMP, MADV_HUGEPAGE,
                    MADV_NOHUGEPAGE, MADV_SEQUENTIAL, MADV_RANDOM};
    for (size_t i = 0; i < sizeof advice / sizeof *advice; i++) {
        char *pages = map(4 * PAGE, MAP_PRIVATE);
        madvise(pages, 4 * PAGE, advice[i]);
        *pages = 1;
    }
    *map(PAGE, MAP_PRIVATE | MAP_NORESERVE) = 1;
    *map(PAGE, MAP_PRIVATE | MAP_GROWSDOWN) = 1;
    *map(8 << 20, MAP_PRIVATE) = 1;
    CHECK(!mlock(map(PAGE, MAP_PRIVATE), PAGE));
    CHECK(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, open("/proc/self/exe", O_RDONLY), PAGE) != MAP_FAILED);
    CHECK(sbrk(PAGE) != (void *)-1);
    int old = survey(before);
    hold();
    int new = survey(after);
    CHECK(old > 15);
    for (int i = 0; i < old; i++) find_in(after, new, before + i, before[i].start);
    for (int i = 0; i < old; i++) find_in(after, new, before + i, before[i].end - 1);
    for (int i = 0; i < new; i++) find_in(before, old, after + i, after[i].start);
    return passed();
}
