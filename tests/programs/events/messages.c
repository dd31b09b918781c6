/* messages KEY: a System V queue, filled by a child that has gone, and a segment that nobody has attached.
 * The queue's id is left in "id". */
#include "check.h"
#include <sys/msg.h>
#include <sys/shm.h>

static struct { long type; char text[1000]; } message;

int main(int argc, char **argv) {
    int key = atoi(argv[1]), queue = msgget(key, IPC_CREAT | IPC_EXCL | 0600), sizes[] = {1000, 0, 7};
    int segment = shmget(key, 100, IPC_CREAT | 0600);
    struct msqid_ds status;
    char *memory = shmat(segment, NULL, 0);
    CHECK(strcpy(memory, "before") && !shmdt(memory) && dprintf(creat("id", 0644), "%d", queue) > 0);
    CHECK(!msgctl(queue, IPC_STAT, &status) && (status.msg_qbytes = 1010) && !msgctl(queue, IPC_SET, &status));
    pid_t child = fork();
    for (int i = 0; !child; i++) {
        if (i == 3) return 0;
        message.type = 9 - i, memset(message.text, 'a' + i, sizes[i]);
        CHECK(!msgsnd(queue, &message, sizes[i], 0));
    }
    CHECK(!reap(child));
    hold();
    message.type = 1;
    CHECK(msgget(key, 0) == queue && msgsnd(queue, &message, 4, IPC_NOWAIT) < 0 && errno == EAGAIN);
    for (int i = 0; i < 3; i++) {
        CHECK(msgrcv(queue, &message, 1000, 0, IPC_NOWAIT) == sizes[i] && message.type == 9 - i);
        CHECK(!sizes[i] || filled(message.text, 'a' + i, sizes[i]));
    }
    CHECK(msgrcv(queue, &message, 1000, 0, IPC_NOWAIT) < 0 && !msgsnd(queue, &message, 5, 0));
    CHECK((memory = shmat(segment, NULL, 0)) != (void *)-1 && !strcmp(memory, "before") && strcpy(memory, "after"));
    return passed();
}
