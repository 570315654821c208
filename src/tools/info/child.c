/* Probes run in child processes, so a driver that hangs or crashes becomes a finding. */
#include "info.h"

#include <err.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MAX_CHILDREN = 2,
    PATIENCE_S = 20
};

void *info_share(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    if (memory == MAP_FAILED)
        err(1, "cannot map memory");
    return memory;
}

static void describe_end(int status, char why[INFO_TEXT_SIZE])
{
    if (!WIFSIGNALED(status))
        snprintf(why, INFO_TEXT_SIZE, "the probe ended with status %d", WEXITSTATUS(status));
    else if (WTERMSIG(status) == SIGALRM)
        snprintf(why, INFO_TEXT_SIZE, "no result within %d s", PATIENCE_S);
    else
        snprintf(why, INFO_TEXT_SIZE, "the probe died: %s", strsignal(WTERMSIG(status)));
}

bool info_run_children(unsigned count, void (*work)(unsigned rank, void *arg), void *arg,
                       char why[INFO_TEXT_SIZE])
{
    pid_t children[MAX_CHILDREN] = {0};
    bool ok = true;

    fflush(NULL);
    for (unsigned rank = 0; ok && rank < count && rank < MAX_CHILDREN; rank++) {
        children[rank] = fork();
        if (children[rank] == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            /* Standard output is the report. */
            dup2(STDERR_FILENO, STDOUT_FILENO);
            alarm(PATIENCE_S);
            work(rank, arg);
            _exit(0);
        }
        ok = children[rank] > 0;
        if (!ok)
            snprintf(why, INFO_TEXT_SIZE, "cannot start a process: %m");
    }
    for (;;) {
        int status;

        for (unsigned rank = 0; !ok && rank < MAX_CHILDREN; rank++) {
            if (children[rank] > 0)
                kill(children[rank], SIGKILL);
        }
        pid_t ended = wait(&status);
        if (ended < 0)
            return ok;
        for (unsigned rank = 0; rank < MAX_CHILDREN; rank++)
            children[rank] = children[rank] == ended ? 0 : children[rank];
        if (ok && status != 0)
            describe_end(status, why);
        ok = ok && status == 0;
    }
}
