/* Loads ./library.so, version 1, and calls it for the first time after the checkpoint. */
#include "check.h"
#include <dlfcn.h>

int main(void) {
    int (*answer)(void) = dlsym(dlopen("./library.so", RTLD_LAZY), "answer");
    hold();
    CHECK(answer() == 1);
    return passed();
}
