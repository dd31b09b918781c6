/* Writes the number of each signal that it gets to stdout. */
#include "check.h"

static void note(int number) { write(1, (char[]){'0' + number / 10, '0' + number % 10, '\n'}, 3); }

int main(void) {
    int numbers[] = {SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGWINCH, SIGRTMIN + 3};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) signal(numbers[i], note);
    hold();
    return passed();
}
