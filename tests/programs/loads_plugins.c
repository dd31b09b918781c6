/* loads_plugins LIBRARY...: loads each, unloads the first, and exits with 40 plus the sum of their answers. */
#include "check.h"
#include <dlfcn.h>
#include <math.h>

int main(int argc, char **argv) {
    int sum = 40 * cos(argc / 1e9);
    for (int i = 1; i < argc; i++) {
        void *library = dlopen(argv[i], RTLD_LAZY);
        CHECK(library);
        sum += ((int (*)(void))dlsym(library, "answer"))();
        if (i == 1) CHECK(!dlclose(library));
    }
    return sum;
}
