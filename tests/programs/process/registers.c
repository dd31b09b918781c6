/* A thread that keeps its values in general and vector registers, with its own rounding mode, loses none. */
// cflags: -O2 -march=native
#include "check.h"
#include <fenv.h>

#if defined __AVX512F__
#define WIDTH 64
#elif defined __AVX2__
#define WIDTH 32
#else
#define WIDTH 16
#endif
#ifdef __x86_64__
#define VECTOR "+v"
#else
#define VECTOR "+w"
#endif

typedef long vector __attribute__((vector_size(WIDTH)));
#define EACH(DO) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) DO(8) DO(9) DO(10)
#define DECLARE(n) vector v##n = lanes * n; long g##n = n;
#define STEP(n) v##n += lanes; g##n++; __asm__ volatile("" : VECTOR(v##n), "+r"(g##n));
#define VERIFY(n) for (int i = 0; i < WIDTH / 8; i++) CHECK(v##n[i] == (steps + n) * (i + 1) && g##n == steps + n);

static volatile int running, stop;

static void *spin(void *unused) {
    vector lanes;
    long steps = 0;
    fesetround(FE_UPWARD);
    for (int i = 0; i < WIDTH / 8; i++) lanes[i] = i + 1;
    EACH(DECLARE)
    for (running = 1; !stop; steps++) { EACH(STEP) }
    EACH(VERIFY)
    volatile double one = 1, tiny = 1e-300;
    CHECK(fegetround() == FE_UPWARD && one + tiny > one);
    return unused;
}

int main(void) {
    pthread_t thread = start_thread(spin, NULL);
    while (!running) sched_yield();
    hold();
    stop = 1;
    CHECK(!pthread_join(thread, NULL) && fegetround() == FE_TONEAREST);
    return passed();
}
