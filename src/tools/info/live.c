/* ucx_info --pid: asks a live process what it is waiting for. */
#include "info.h"

#include "../json.h"

#include <ucs/net/hello.h>
#include <ucs/stats/inspect_wire.h>
#include <ucs/sys/arith.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/system.h>
#include <ucs/sys/unix_socket.h>

#include <err.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    PATIENCE_S = 5,
    RATE_INTERVAL_US = 250000
};

#define give_up(pid, format, ...) errx(1, "process %d " format, (int)(pid), ##__VA_ARGS__)

/* The id that a process in a container has for itself. */
static long own_id(pid_t pid)
{
    char path[64], line[256];
    long id = pid;

    snprintf(path, sizeof(path), "/proc/%d/status", (int)pid);
    FILE *file = fopen(path, "re");
    while (file != NULL && fgets(line, sizeof(line), file) != NULL) {
        if (strncmp(line, "NSpid:\t", 7) == 0)
            id = strtol(strrchr(line, '\t'), NULL, 10);
    }
    if (file != NULL)
        fclose(file);
    return id;
}

/* Anybody may make a socket of any name, so the kernel is asked whose it is. */
static int connect_if_owned(pid_t pid, const char *listed)
{
    const ucs_unix_name_t name = ucs_unix_name("", "%.*s", (int)strcspn(listed, "\n"), listed);
    struct timeval patience = {.tv_sec = PATIENCE_S};
    int fd = ucs_unix_open(SOCK_STREAM);

    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
    if (!ucs_unix_connect(fd, &name) || ucs_unix_peer(fd).pid != pid)
        ucs_fd_close(&fd);
    return fd;
}

static int connect_to(pid_t pid)
{
    char path[64], prefix[64], line[512];
    bool is_listed = false;
    int fd = -1;

    if (kill(pid, 0) != 0)
        give_up(pid, "%s", errno == ESRCH ? "does not exist" : "belongs to another user");
    snprintf(path, sizeof(path), "/proc/%d/net/unix", (int)pid);
    snprintf(prefix, sizeof(prefix), " @" UCS_INSPECT_SOCKET "%ld.", own_id(pid));

    FILE *sockets = fopen(path, "re");
    if (sockets == NULL)
        give_up(pid, "cannot be looked up in %s: %s", path, strerror(errno));
    while (fd < 0 && fgets(line, sizeof(line), sockets) != NULL) {
        const char *name = strstr(line, prefix);

        is_listed |= name != NULL;
        if (name != NULL)
            fd = connect_if_owned(pid, name + 2);
    }
    fclose(sockets);
    if (fd < 0 && is_listed)
        give_up(pid,
                "cannot be reached; if it has its own network namespace, run: nsenter "
                "--net --target %d ucx_info --pid %d",
                (int)pid, (int)pid);
    if (fd < 0)
        give_up(pid, "has no Laneway worker, or has UCX_INSPECT=n; give a rank, not its launcher");
    return fd;
}

static void ask(pid_t pid, char text[UCS_INSPECT_MAX_ANSWER + 1])
{
    int fd = connect_to(pid);
    size_t length = 0;
    ssize_t count;

    ucs_hello_send(fd, ucs_hello_make(UCS_INSPECT_MAGIC, 0, 0, 0), NULL, 0);
    while ((count = recv(fd, text + length, UCS_INSPECT_MAX_ANSWER - length, 0)) > 0)
        length += (size_t)count;
    if (count < 0 && errno == EAGAIN)
        give_up(pid, "gave no answer in %d s; it may be stopped, or under a debugger", PATIENCE_S);
    ucs_fd_close(&fd);
    if (strcmp(text, "refused\n") == 0)
        give_up(pid, "belongs to another user");
    if (strncmp(text, "process\t", 8) != 0 || length < 5 ||
        strcmp(text + length - 5, "\nend\n") != 0)
        give_up(pid, "gave no whole answer; it may be ending, short of descriptors, or of another "
                     "release");
}

/* A number in the line that starts at `line`; 0 if that is NULL, or has no such field. */
static uint64_t field_of(const char *line, const char *name)
{
    const char *at = line == NULL ? NULL : memmem(line, strcspn(line, "\n"), name, strlen(name));

    return at == NULL ? 0 : strtoull(at + strlen(name), NULL, 10);
}

static void print_rate(FILE *to, const char *line, const char *before, const char *count,
                       const char *rate, uint64_t interval_ns)
{
    uint64_t now = field_of(line, count);
    uint64_t bytes = now - ucs_size_min(field_of(before, count), now);

    fprintf(to, "\t%s#%.0f", rate, (double)bytes * 1e9 / (double)interval_ns);
}

/* The later answer, with each link's rates since the earlier one. */
static char *add_rates(pid_t pid, const char *earlier, char *later, uint64_t interval_ns)
{
    char *result = NULL;
    size_t size;
    FILE *to = open_memstream(&result, &size);

    if (to == NULL)
        give_up(pid, "cannot be described: %s", strerror(errno));
    for (const char *line; (line = strsep(&later, "\n")) != NULL && line[0] != '\0';) {
        fputs(line, to);
        if (strncmp(line, "link\t", 5) == 0) {
            const char *before =
                memmem(earlier, strlen(earlier), line, 5 + strcspn(line + 5, "\t"));

            print_rate(to, line, before, "\tsent_bytes#", "sent_per_s", interval_ns);
            print_rate(to, line, before, "\treceived_bytes#", "received_per_s", interval_ns);
        }
        fputc('\n', to);
    }
    fclose(to);
    return result;
}

char *info_ask_process(pid_t pid)
{
    static char first[UCS_INSPECT_MAX_ANSWER + 1];
    static char second[UCS_INSPECT_MAX_ANSWER + 1];
    static char *with_rates;

    ask(pid, first);
    if (strstr(first, "\nlink\t") == NULL)
        return first;

    uint64_t start_ns = ucs_now_ns();
    usleep(RATE_INTERVAL_US);
    ask(pid, second);
    return with_rates = add_rates(pid, first, second, ucs_now_ns() - start_ns);
}

static void print_fields(char *fields, bool json)
{
    for (const char *separator = ""; fields != NULL; separator = ", ") {
        char *name = strsep(&fields, "\t");
        char *value = name + strspn(name, "abcdefghijklmnopqrstuvwxyz_");
        bool is_number =
            *value == '#' && value[1] != '\0' && value[1 + strspn(value + 1, "0123456789")] == '\0';

        if (*value != '\0')
            *value++ = '\0';
        if (json && !is_number) {
            tools_print_json_member(separator, name, value);
        } else if (json) {
            printf("%s\"%s\": %s", separator, name, value);
        } else {
            printf(" %s=", name);
            for (; *value != '\0'; value++)
                putchar((unsigned char)*value < ' ' ? '?' : *value);
        }
    }
}

/* Counters that are zero are left out of the text. */
static void print_text(char *answer)
{
    for (char *line; (line = strsep(&answer, "\n")) != NULL && line[0] != '\0';) {
        const char *kind = strsep(&line, "\t");
        bool is_top = strcmp(kind, "worker") == 0 || strcmp(kind, "process") == 0;
        bool is_counter = strcmp(kind, "counter") == 0;

        if (line == NULL || (is_counter && strcmp(strrchr(line, '#') ?: "", "#0") == 0))
            continue;
        printf(is_top || is_counter ? "%s%s" : "%s%-10s",
               strcmp(kind, "worker") == 0 ? "\n"
               : is_top || is_counter      ? ""
                                           : "  ",
               kind);
        print_fields(line, false);
        putchar('\n');
    }
}

/* Prints the lines of one kind as an array, from `answer` to the next worker. */
static void print_json_array(const char *answer, const char *kind, const char *name)
{
    const char *separator = "";

    printf(", \"%s\": [", name);
    for (; *answer != '\0' && strncmp(answer, "worker\t", 7) != 0;
         answer = strchr(answer, '\n') + 1) {
        char line[1024];

        if (strncmp(answer, kind, strlen(kind)) != 0 || answer[strlen(kind)] != '\t')
            continue;
        snprintf(line, sizeof(line), "%.*s", (int)strcspn(answer, "\n"), answer);
        printf("%s\n      {", separator);
        print_fields(line + strlen(kind) + 1, true);
        putchar('}');
        separator = ",";
    }
    putchar(']');
}

/* Prints the fields of the first line, and returns the next. */
static char *print_json_head(char *answer)
{
    char *fields = strchr(strsep(&answer, "\n"), '\t') + 1;

    print_fields(fields, true);
    return answer;
}

static void print_json(char *answer)
{
    const char *separator = "";

    answer = print_json_head(answer);
    print_json_array(answer, "counter", "counters");
    printf(", \"workers\": [");
    while (strncmp(answer, "worker\t", 7) == 0 || (answer = strstr(answer, "\nworker\t")) != NULL) {
        printf("%s\n    {", separator);
        answer = print_json_head(answer + (*answer == '\n'));
        print_json_array(answer, "peer", "peers");
        print_json_array(answer, "link", "links");
        print_json_array(answer, "send", "sends");
        print_json_array(answer, "receive", "receives");
        print_json_array(answer, "unexpected", "unexpected");
        print_json_array(answer, "omitted", "omitted");
        putchar('}');
        separator = ",";
    }
    putchar(']');
}

void info_print_process(char *answer, bool json)
{
    (json ? print_json : print_text)(answer);
}
