/* Every signal keeps its action, and a handler that is running on the alternate stack returns from it. */
#include "check.h"

static void nothing(int number) {}

static void hold_in_handler(int number) {
    stack_t stack;
    sigset_t mask;
    hold();
    CHECK(!sigaltstack(NULL, &stack) && stack.ss_flags == SS_ONSTACK);
    CHECK(!sigprocmask(SIG_BLOCK, NULL, &mask) && sigismember(&mask, number));
}

int main(void) {
    static struct sigaction before[NSIG], after;
    int flags[] = {SA_RESTART, SA_NODEFER, SA_RESETHAND, SA_SIGINFO | SA_ONSTACK};
    stack_t stack = {.ss_sp = map(1 << 17, MAP_PRIVATE), .ss_size = 1 << 17}, seen;
    sigset_t mask;
    CHECK(!sigaltstack(&stack, NULL));
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action = {.sa_handler = number % 3 ? nothing : SIG_IGN, .sa_flags = flags[number % 4]};
        sigaddset(&action.sa_mask, number % 8 + 1);
        if (number == SIGUSR1) action = (struct sigaction){.sa_handler = hold_in_handler, .sa_flags = SA_ONSTACK};
        sigaction(number, &action, NULL);
        sigaction(number, NULL, &before[number]);
    }
    raise(SIGUSR1);
    for (int number = 1; number < NSIG; number++)
        if (!sigaction(number, NULL, &after)) {
            CHECK(after.sa_handler == before[number].sa_handler && after.sa_flags == before[number].sa_flags);
            CHECK(!memcmp(&after.sa_mask, &before[number].sa_mask, 8));
        }
    CHECK(!sigaltstack(NULL, &seen) && seen.ss_sp == stack.ss_sp && seen.ss_size == stack.ss_size && !seen.ss_flags);
    CHECK(!sigprocmask(SIG_BLOCK, NULL, &mask) && !sigismember(&mask, SIGUSR1));
    CHECK(!raise(SIGHUP) && !raise(SIGQUIT));
    return passed();
}
