/* The process is who it was: ids, name, executable, arguments, environment, auxiliary vector, no capability. */
#include "check.h"

int main(int argc, char **argv) {
    const char *paths[] = {"/proc/self/cmdline", "/proc/self/environ", "/proc/self/auxv", "/proc/self/comm"};
    static char before[4][1 << 15], after[1 << 15], exe[2][4096];
    size_t sizes[4];
    pid_t pid = getpid();
    uid_t uid = getuid();
    gid_t gid = getgid();
    argv[0][0] = '!';
    prctl(PR_SET_NAME, "odd) (name");
    for (int i = 0; i < 4; i++) sizes[i] = slurp(paths[i], before[i], sizeof after);
    CHECK(readlink("/proc/self/exe", exe[0], 4095) > 0);
    hold();
    CHECK(getpid() == pid && gettid() == pid && !kill(pid, 0));
    CHECK(getuid() == uid && geteuid() == uid && getgid() == gid);
    for (int i = 0; i < 4; i++) CHECK(slurp(paths[i], after, sizeof after) == sizes[i]);
    for (int i = 0; i < 4; i++) CHECK(!memcmp(before[i], after, slurp(paths[i], after, sizeof after)));
    CHECK(readlink("/proc/self/exe", exe[1], 4095) > 0 && !strcmp(exe[0], exe[1]));
    slurp("/proc/self/status", after, sizeof after);
    CHECK(strstr(after, "CapPrm:\t0000000000000000") && strstr(after, "CapAmb:\t0000000000000000"));
    return passed();
}
