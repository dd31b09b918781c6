/* Thousands of pieces of shared memory keep each its own content. */
#include "check.h"

#define COUNT 3000

int main(void) {
    static int *pieces[COUNT];
    for (int i = 0; i < COUNT; i++) *(pieces[i] = (int *)map(PAGE, MAP_SHARED)) = i;
    hold();
    for (int i = 0; i < COUNT; i++) CHECK(*pieces[i] == i);
    return passed();
}
