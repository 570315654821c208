/* Reading, changing, copying and printing a client's table of settings. */
#include <compat/config.h>
#include <ucs/config/sources.h>
#include <ucs/config/text.h>
#include <ucs/log/log.h>

#include <stdlib.h>
#include <string.h>

enum {
    NAME_SIZE = 256,
    TEXT_SIZE = 1024,
    MAX_VALUE_SIZE = 4096 /* of any kind, also a client's own */
};

/* The prefixes of a table and of those around it. */
typedef struct scope {
    const char *prefix;
    const struct scope *outer;
} scope_t;

typedef ucs_status_t (*visit_t)(const ucs_config_field_t *field, void *value, const scope_t *scope,
                                void *arg);

typedef struct {
    const char *name;
    const char *text;
    bool is_found;
} change_t;

typedef struct {
    const char *env_prefix;
    bool ignores_errors;
} environment_t;

typedef struct {
    FILE *stream;
    const char *env_prefix;
    const char *filter;
    unsigned flags;
} report_t;

/* Whether the field has storage of its own, as against being another name or a retired one. */
static bool owns_value(const ucs_config_field_t *field)
{
    return field->default_value != NULL && field->offset != SIZE_MAX;
}

/* Visits the fields of a table and of those nested in it, until one fails. */
static ucs_status_t walk(const ucs_config_field_t *table, void *options, const char *prefix,
                         const scope_t *outer, visit_t visit, void *arg)
{
    const scope_t scope = {prefix != NULL ? prefix : "", outer};
    ucs_status_t status = UCS_OK;

    for (const ucs_config_field_t *field = table; field->name != NULL && status == UCS_OK;
         field++) {
        if (field->offset == SIZE_MAX)
            continue;

        void *value = (char *)options + field->offset;
        /* Only a nested table has no text to write. */
        status = field->parser.write == NULL
                     ? walk(field->parser.arg, value, field->name, &scope, visit, arg)
                     : visit(field, value, &scope, arg);
    }
    return status;
}

static void release_fields(void *options, const ucs_config_field_t *table,
                           const ucs_config_field_t *end)
{
    for (const ucs_config_field_t *field = table; field != end && field->name != NULL; field++) {
        if (owns_value(field))
            field->parser.release((char *)options + field->offset, field->parser.arg);
    }
}

static ucs_status_t refuse(const ucs_config_field_t *field, const char *name, const char *text)
{
    char allowed[TEXT_SIZE];

    field->parser.help(allowed, sizeof(allowed), field->parser.arg);
    ucs_log(UCS_LOG_LEVEL_ERROR, "%s=%.200s is not valid; allowed: %s", name, text, allowed);
    return UCS_ERR_INVALID_PARAM;
}

static ucs_status_t read_defaults(void *options, const ucs_config_field_t *table)
{
    for (const ucs_config_field_t *field = table; field->name != NULL; field++) {
        if (owns_value(field) &&
            !field->parser.read(field->default_value, (char *)options + field->offset,
                                field->parser.arg)) {
            release_fields(options, table, field);
            return refuse(field, field->name, field->default_value);
        }
    }
    return UCS_OK;
}

/* A table does not say how large a value is, so the text is first tried on spare storage. */
static ucs_status_t replace(const ucs_config_field_t *field, void *value, const char *name,
                            const char *given)
{
    _Alignas(max_align_t) char trial[MAX_VALUE_SIZE] = {0};
    const ucs_config_parser_t *parser = &field->parser;
    char *copy = strdup(given);
    ucs_status_t status;

    if (copy == NULL)
        return UCS_ERR_NO_MEMORY;

    const char *text = ucs_unquote(copy);
    if (parser->read(text, trial, parser->arg)) {
        parser->release(trial, parser->arg);
        parser->release(value, parser->arg);
        status = parser->read(text, value, parser->arg) ? UCS_OK : UCS_ERR_NO_MEMORY;
    } else {
        status = refuse(field, name, text);
    }
    free(copy);
    return status;
}

static ucs_status_t change_if_named(const ucs_config_field_t *field, void *value,
                                    const scope_t *scope, void *arg)
{
    change_t *change = arg;
    bool is_named = strcmp(change->name, field->name) == 0;

    for (; scope != NULL && !is_named; scope = scope->outer) {
        is_named = ucs_starts_with(change->name, scope->prefix) &&
                   strcmp(change->name + strlen(scope->prefix), field->name) == 0;
    }
    change->is_found |= is_named;
    return is_named ? replace(field, value, change->name, change->text) : UCS_OK;
}

ucs_status_t ucs_config_parser_set_value(void *options, const ucs_config_field_t *table,
                                         const char *prefix, const char *name, const char *text)
{
    change_t change = {name, text, false};
    ucs_status_t status = walk(table, options, prefix, NULL, change_if_named, &change);

    return change.is_found ? status : UCS_ERR_NO_ELEM;
}

static ucs_status_t read_variables(const ucs_config_field_t *field, void *value,
                                   const scope_t *scope, void *arg)
{
    const environment_t *environment = arg;
    ucs_status_t status = UCS_OK;
    char name[NAME_SIZE];

    for (; scope != NULL && status == UCS_OK; scope = scope->outer) {
        snprintf(name, sizeof(name), "%s%s%s", environment->env_prefix, scope->prefix, field->name);

        const char *text = getenv(name);
        if (text != NULL && (status = replace(field, value, name, text)) != UCS_OK &&
            environment->ignores_errors)
            status = UCS_OK;
    }
    return status;
}

/* The UCC_ of OMPI_UCC_. */
static const char *last_word(const char *prefix)
{
    const char *gap = memrchr(prefix, '_', strlen(prefix) - (*prefix != '\0'));

    return gap != NULL ? gap + 1 : prefix;
}

ucs_status_t ucs_config_parser_fill_opts(void *options, const ucs_config_table_entry_t *entry,
                                         const char *env_prefix, int ignore_errors)
{
    environment_t general = {last_word(env_prefix), ignore_errors};
    environment_t own = {env_prefix, ignore_errors};
    ucs_status_t status = read_defaults(options, entry->table);

    if (status != UCS_OK)
        return status;
    status = walk(entry->table, options, entry->prefix, NULL, read_variables, &general);
    if (status == UCS_OK && own.env_prefix != general.env_prefix)
        status = walk(entry->table, options, entry->prefix, NULL, read_variables, &own);
    if (status != UCS_OK)
        release_fields(options, entry->table, NULL);
    return status;
}

void ucs_config_parser_release_opts(void *options, const ucs_config_field_t *table)
{
    release_fields(options, table, NULL);
}

static void print_doc(const report_t *report, const ucs_config_field_t *field, const scope_t *scope)
{
    char allowed[TEXT_SIZE];

    fputs("#\n", report->stream);
    for (const char *line = field->doc; line != NULL && *line != '\0';) {
        const char *end = strchrnul(line, '\n');

        fprintf(report->stream, "# %.*s\n", (int)(end - line), line);
        line = end + (*end == '\n');
    }
    field->parser.help(allowed, sizeof(allowed), field->parser.arg);
    fprintf(report->stream, "#\n# syntax:    %s\n", allowed);
    for (; scope->outer != NULL; scope = scope->outer) {
        if (strcmp(scope->prefix, scope->outer->prefix) != 0)
            fprintf(report->stream, "# inherits:  %s%s%s\n", report->env_prefix, scope->prefix,
                    field->name);
    }
    fputs("#\n", report->stream);
}

static ucs_status_t print_field(const ucs_config_field_t *field, void *value, const scope_t *scope,
                                void *arg)
{
    const report_t *report = arg;
    const scope_t *outermost = scope;
    char name[NAME_SIZE], text[TEXT_SIZE] = "";

    while (outermost->outer != NULL)
        outermost = outermost->outer;
    snprintf(name, sizeof(name), "%s%s%s", report->env_prefix, outermost->prefix, field->name);
    if (!owns_value(field) || (report->filter != NULL && strstr(name, report->filter) == NULL))
        return UCS_OK;

    field->parser.write(text, sizeof(text), value, field->parser.arg);
    bool is_comment = (report->flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT) &&
                      strcasecmp(text, field->default_value) == 0;
    if (report->flags & UCS_CONFIG_PRINT_DOC)
        print_doc(report, field, scope);
    fprintf(report->stream, "%s%s=%s\n%s", is_comment ? "# " : "", name, text,
            report->flags & UCS_CONFIG_PRINT_DOC ? "\n" : "");
    return UCS_OK;
}

void ucs_config_parser_print_opts(FILE *stream, const char *title, const void *options,
                                  const ucs_config_field_t *table, const char *table_prefix,
                                  const char *env_prefix, ucs_config_print_flags_t flags,
                                  const char *filter)
{
    report_t report = {stream, env_prefix, filter, flags};

    if (flags & UCS_CONFIG_PRINT_HEADER)
        fprintf(stream, "\n#\n# %s\n#\n\n", title);
    if (flags & UCS_CONFIG_PRINT_CONFIG)
        walk(table, (void *)options, table_prefix, NULL, print_field, &report);
}

int ucs_config_sscanf_table(const char *text, void *value, const void *arg)
{
    char *copy = strdup(text), *rest = copy;
    bool has_defaults = copy != NULL && read_defaults(value, arg) == UCS_OK, ok = has_defaults;

    for (char *item; ok && (item = strsep(&rest, ";")) != NULL;) {
        const char *name = strsep(&item, "=");

        ok = item != NULL ? ucs_config_parser_set_value(value, arg, NULL, name, item) == UCS_OK
                          : *name == '\0';
    }
    if (has_defaults && !ok)
        release_fields(value, arg, NULL);
    free(copy);
    return ok;
}

ucs_status_t ucs_config_clone_table(const void *from, void *to, const void *arg)
{
    for (const ucs_config_field_t *field = arg; field->name != NULL; field++) {
        if (!owns_value(field))
            continue;

        ucs_status_t status = field->parser.clone((const char *)from + field->offset,
                                                  (char *)to + field->offset, field->parser.arg);
        if (status != UCS_OK) {
            release_fields(to, arg, field);
            return status;
        }
    }
    return UCS_OK;
}

void ucs_config_release_table(void *value, const void *arg)
{
    release_fields(value, arg, NULL);
}

void ucs_config_help_table(char *text, size_t size, const void *arg)
{
    snprintf(text, size, "NAME=value, separated by ';'");
}
