/* A library whose code, constants, data and thread-local data all go into its answer. */
// cflags: -shared -fPIC
static const volatile char table[1 << 18] = {[200000] = VERSION};
static int calls;
static __thread int own = VERSION;

__attribute__((constructor)) static void prepare(void) { calls = 100; }

int answer(void) { return ++calls > 100 && table[200000] == VERSION && own == VERSION ? VERSION : -1; }
