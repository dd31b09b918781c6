/* Calls a function for the first time after the checkpoint, so that the dynamic linker saves the registers then.
 * It may use the stack below the caller only. Built with -z lazy, for x86-64. */
#include "check.h"

int main(void) {
    volatile char guard[4096];
    for (size_t i = 0; i < sizeof guard; i++) guard[i] = 0x5A;
    hold();
    CHECK(strverscmp("a9", "a10") < 0);
    for (size_t i = 0; i < sizeof guard; i++) CHECK(guard[i] == 0x5A);
    return passed();
}
