/* Reads ucx.conf files, however an editor saved them, and the environment. */
#include <ucs/config/sources.h>

#include <ucs/config/text.h>
#include <ucs/log/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/module.h>

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_FILE_SIZE (1 << 20)
#define FILE_NAME "ucx.conf"

/* A section applies while all its conditions hold. */
typedef enum {
    SECTION_APPLIES,
    SECTION_UNDECIDED,
    SECTION_SKIPPED
} section_t;

typedef struct {
    ucs_list_t *list;
    char place[PATH_MAX + 16];
    section_t section;
    bool is_untrusted;
} reader_t;

static ucs_status_t add(ucs_list_t *list, const char *name, size_t name_length, const char *value,
                        const char *place, bool undecided)
{
    size_t size = name_length + 1 + strlen(value) + 1 + strlen(place) + 1;
    ucs_assignment_t *item = malloc(sizeof(*item) + size);

    if (item == NULL)
        return UCS_ERR_NO_MEMORY;
    snprintf(item->name, size, "%.*s%c%s%c%s", (int)name_length, name, 0, value, 0, place);
    item->value = item->name + name_length + 1;
    item->place = item->value + strlen(value) + 1;
    item->undecided = undecided;
    ucs_list_append(list, &item->node);
    return UCS_OK;
}

static char *trim(char *text)
{
    size_t length;

    text += strspn(text, " \t\r\n");
    for (length = strlen(text); length > 0 && strchr(" \t\r\n", text[length - 1]); length--)
        continue;
    text[length] = '\0';
    return text;
}

char *ucs_unquote(char *text)
{
    size_t length;

    text = trim(text);
    const char *quote = ucs_closing_quote(text, &length);
    if (quote == NULL || strlen(text) < 2 * length ||
        strcmp(text + strlen(text) - length, quote) != 0)
        return text;
    text[strlen(text) - length] = '\0';
    return trim(text + length);
}

void ucs_blank_invisibles(char *text)
{
    for (const char *const *invisible = ucs_invisibles; *invisible != NULL; invisible++) {
        for (char *at = text; (at = strstr(at, *invisible)) != NULL;)
            memset(at, ' ', strlen(*invisible));
    }
}

/* After a value, a comment needs a space before it. Returns false if a quote stays open. */
static bool cut_comment(char *value)
{
    char *at = value + strspn(value, " \t");
    size_t length;
    const char *quote = ucs_closing_quote(at, &length);

    if (quote != NULL && (at = strstr(at + length, quote)) == NULL)
        return false;
    for (; *at != '\0'; at++) {
        if ((*at == '#' || *at == ';') && at > value && (at[-1] == ' ' || at[-1] == '\t')) {
            *at = '\0';
            break;
        }
    }
    return true;
}

static section_t judge_condition(const char *name, const char *value)
{
#if defined(__x86_64__)
    if (strcasecmp(name, "CPU vendor") == 0) {
        bool holds = (strcasecmp(value, "AMD") == 0 && __builtin_cpu_is("amd")) ||
                     (strcasecmp(value, "Intel") == 0 && __builtin_cpu_is("intel"));
        if (holds || __builtin_cpu_is("amd") || __builtin_cpu_is("intel"))
            return holds ? SECTION_APPLIES : SECTION_SKIPPED;
    }
#endif
    return SECTION_UNDECIDED;
}

static bool is_condition(const char *name)
{
    return strncasecmp(name, "CPU ", 4) == 0 || strncasecmp(name, "DMI ", 4) == 0 ||
           strcasecmp(name, "Product name") == 0;
}

static ucs_status_t refuse_line(const reader_t *reader, const char *why)
{
    ucs_log(UCS_LOG_LEVEL_ERROR, "%s%s", reader->place, why);
    return UCS_ERR_INVALID_PARAM;
}

static ucs_status_t read_assignment(reader_t *reader, char *name, char *value)
{
    if (!cut_comment(value))
        return refuse_line(reader, "a quote is not closed");
    if (is_condition(name)) {
        section_t verdict = judge_condition(name, ucs_unquote(value));
        reader->section = verdict > reader->section ? verdict : reader->section;
        return UCS_OK;
    }
    if (ucs_starts_with(name, "export ") || ucs_starts_with(name, "export\t"))
        name = trim(name + strlen("export"));
    for (char *at = name; *at != '\0'; at++) {
        *at = (char)(*at >= 'a' && *at <= 'z' ? *at - 'a' + 'A' : *at);
        if (!isalnum((unsigned char)*at) && *at != '_')
            return refuse_line(reader, "a name may hold only letters, digits and _");
    }
    if (*name == '\0')
        return refuse_line(reader, "the line has no name; write UCX_NAME=value");
    if (reader->section == SECTION_SKIPPED)
        return UCS_OK;
    /* Anybody may leave a file in a folder such as /tmp. */
    if (reader->is_untrusted && (strstr(name, "UCX_MODULE_DIR") || strstr(name, "UCX_LOG_FILE") ||
                                 strstr(name, "UCX_STATS_DEST") || strstr(name, "UCX_SHM_DIR") ||
                                 strstr(name, "UCX_KEY") || strstr(name, "UCX_ENCRYPT"))) {
        ucs_log(UCS_LOG_LEVEL_WARN,
                "%s%s is ignored, because another user owns the file; set "
                "UCX_CONFIG_DIR to its folder to trust it",
                reader->place, name);
        return UCS_OK;
    }
    return add(reader->list, name, strlen(name), value, reader->place,
               reader->section == SECTION_UNDECIDED);
}

static ucs_status_t read_line(reader_t *reader, char *line)
{
    line = trim(line);
    if (*line == '\0' || *line == '#' || *line == ';')
        return UCS_OK;
    if (*line == '[') {
        char *end = strchr(line, ']');
        reader->section = SECTION_APPLIES;
        if (end == NULL || strchr("#;", *trim(end + 1)) == NULL)
            return refuse_line(reader, "a section's line must be [name] alone");
        return UCS_OK;
    }

    char *separator = strpbrk(line, "=:");
    /* UCX's ucx_info -ca writes such lines, and its output is a common start for a file. */
    if (separator == NULL && strstr(line, " (deprecated)") != NULL)
        return UCS_OK;
    if (separator == NULL)
        return refuse_line(reader, "the line is not UCX_NAME=value, a [section] or a # comment");
    *separator = '\0';
    return read_assignment(reader, trim(line), separator + 1);
}

static ucs_status_t read_text(reader_t *reader, const char *path, char *text, size_t length)
{
    ucs_status_t status = UCS_OK;

    snprintf(reader->place, sizeof(reader->place), "%s:1: ", path);
    if (length > MAX_FILE_SIZE)
        return refuse_line(reader, "the file is over the limit of 1 MiB");
    if (strlen(text) != length)
        return refuse_line(reader, "the file is UTF-16 or binary; save it as UTF-8");

    ucs_blank_invisibles(text);
    for (unsigned number = 1; status == UCS_OK && *text != '\0'; number++) {
        snprintf(reader->place, sizeof(reader->place), "%s:%u: ", path, number);
        status = read_line(reader, ucs_take_line(&text));
    }
    return status;
}

static ucs_status_t read_file(ucs_list_t *list, const char *path, bool check_owner)
{
    reader_t reader = {.list = list};
    struct stat facts;

    if (stat(path, &facts) != 0 || S_ISCHR(facts.st_mode))
        return UCS_OK;
    if (!S_ISREG(facts.st_mode)) {
        ucs_log(UCS_LOG_LEVEL_WARN, "%s is not a regular file; ignored", path);
        return UCS_OK;
    }
    reader.is_untrusted = check_owner && facts.st_uid != 0 && facts.st_uid != geteuid();

    char *text = malloc(MAX_FILE_SIZE + 2);
    if (text == NULL)
        return UCS_ERR_NO_MEMORY;

    FILE *file = fopen(path, "re");
    size_t length = file == NULL ? 0 : fread(text, 1, MAX_FILE_SIZE + 1, file);
    ucs_status_t status = UCS_OK;

    text[length] = '\0';
    if (file == NULL || ferror(file))
        ucs_log(UCS_LOG_LEVEL_WARN, "cannot read %s: %s; ignored", path, ucs_errno_text(errno));
    else
        status = read_text(&reader, path, text, length);
    if (file != NULL)
        fclose(file);
    free(text);
    return status;
}

static ucs_status_t read_folder(ucs_list_t *list, const char *folder)
{
    char path[PATH_MAX];

    if (folder == NULL || folder[0] == '\0' ||
        snprintf(path, sizeof(path), "%s/" FILE_NAME, folder) >= (int)sizeof(path))
        return UCS_OK;
    return read_file(list, path, false);
}

static bool is_current_folder(const char *folder)
{
    struct stat a, b;

    return folder != NULL && stat(folder, &a) == 0 && stat(".", &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

ucs_status_t ucs_assignments_read(ucs_list_t *list, const char *file)
{
    char installed[PATH_MAX];
    const char *chosen = secure_getenv("UCX_CONFIG_DIR");
    /* PREFIX/etc/ucx is found from the library, so that a moved prefix keeps its file. */
    const char *folders[] = {"/etc/ucx", ucs_beside_library("/../etc/ucx", installed),
                             secure_getenv("HOME"), chosen};
    /* A set-user-id program takes nothing from whoever started it. */
    bool is_privileged = getauxval(AT_SECURE) != 0;
    ucs_status_t status = UCS_OK;

    for (size_t i = 0; status == UCS_OK && i < ucs_static_array_size(folders); i++)
        status = read_folder(list, folders[i]);
    if (status == UCS_OK && !is_privileged && !is_current_folder(chosen))
        status = read_file(list, "./" FILE_NAME, true);
    if (status == UCS_OK && file != NULL)
        status = read_file(list, file, false);

    for (char **entry = environ; status == UCS_OK && !is_privileged && entry && *entry; entry++) {
        size_t length = strcspn(*entry, "=");
        const char *mark = strcasestr(*entry, "UCX_");

        /* A name with wildcards, which no shell can set, would be matched as a pattern. */
        if ((*entry)[length] == '=' && mark != NULL && mark < *entry + length &&
            strcspn(*entry, "*?[\\") > length)
            status = add(list, *entry, length, *entry + length + 1, "", false);
    }
    return status;
}
