/* Starts the ranks as fresh processes, so that each loads the library as a real program does. */
#include "bench.h"

#include <errno.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static const char rank_variable[] = "LANEWAY_BENCH_RANK";
static const char control_variable[] = "LANEWAY_BENCH_CONTROL";

static size_t control_size(const bench_t *bench)
{
    return sizeof(bench_control_t) + (size_t)bench->ranks * BENCH_BLOB_SIZE;
}

static void map_control(bench_t *bench, int fd)
{
    bench->control = mmap(NULL, control_size(bench), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bench->control == MAP_FAILED) {
        bench_fail("cannot map the control memory: %m");
    }
}

/* Answers as a container's default profile does. */
static void deny_cross_memory_attach(void)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)};
    struct sock_fprog program = {.len = sizeof(filter) / sizeof(filter[0]), .filter = filter};

    /* Without SPEC_ALLOW, older kernels slow a filtered process with speculation barriers. */
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &program)) {
        bench_fail("cannot install the seccomp filter: %m");
    }
}

static void set_number(const char *variable, unsigned value)
{
    char text[16];

    snprintf(text, sizeof(text), "%u", value);
    setenv(variable, text, 1);
}

static void start_rank(const bench_t *bench, unsigned rank, const char *program, char **argv)
{
    unsigned cpu = bench->options.cpus[rank % 2];
    pid_t pid = fork();
    cpu_set_t cpus;

    if (pid < 0) {
        bench_fail("cannot start rank %u: %m", rank);
    }
    if (pid > 0) {
        return;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    if (sched_setaffinity(0, sizeof(cpus), &cpus) != 0) {
        bench_fail("cannot run on core %u: %m; choose others with --cpus", cpu);
    }
    if (bench->options.deny_cma) {
        deny_cross_memory_attach();
    }
    set_number(rank_variable, rank);
    execv(program, argv);
    bench_fail("cannot run %s: %m", program);
}

static void on_timeout(int signal_number)
{
    static const char message[] = "laneway-bench: the test did not finish within --timeout\n";

    _exit(write(STDERR_FILENO, message, sizeof(message) - 1) < 0 ? 2 : 1);
}

/* The ranks die with the launcher, so any exit from here ends them all. */
int bench_launch(bench_t *bench, char **argv)
{
    int fd = memfd_create("laneway-bench", 0);
    char program[PATH_MAX] = "";
    int status;

    if (fd < 0 || ftruncate(fd, (off_t)control_size(bench)) != 0 ||
        readlink("/proc/self/exe", program, sizeof(program) - 1) < 0) {
        bench_fail("cannot prepare the ranks: %m");
    }
    map_control(bench, fd);
    set_number(control_variable, fd);
    signal(SIGALRM, on_timeout);
    alarm(bench->options.timeout_s);

    bench->control->launch_ns = bench_now_ns();
    for (unsigned rank = 0; rank < bench->ranks; rank++) {
        start_rank(bench, rank, program, argv);
    }
    while (wait(&status) > 0) {
        if (WIFSIGNALED(status)) {
            bench_fail("a rank died: %s", strsignal(WTERMSIG(status)));
        }
        if (WEXITSTATUS(status) != 0) {
            return 1;
        }
    }
    return 0;
}

bool bench_join(bench_t *bench)
{
    const char *rank = getenv(rank_variable);
    const char *control = getenv(control_variable);

    if (rank == NULL || control == NULL) {
        return false;
    }
    bench->rank = bench_parse_number(rank_variable, rank, 0, bench->ranks - 1);
    map_control(bench, (int)bench_parse_number(control_variable, control, 0, INT_MAX));
    return true;
}
