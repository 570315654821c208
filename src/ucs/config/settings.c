#include <ucs/config/repair.h>
#include <ucs/config/sources.h>

#include <ucs/log/log.h>
#include <ucs/sys/system.h>

#include <ctype.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* The assignment that decides each setting of the table, or NULL. */
typedef const ucs_assignment_t *winners_t[UCS_SETTINGS_MAX_COUNT];

static pthread_once_t process_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t process_lock = PTHREAD_MUTEX_INITIALIZER;
static ucs_settings_t process_settings;
static bool is_applied; /* from then on, reading settings leaves the log as it is */

/* By any of its names. */
static const ucs_setting_t *find_setting(const char *name)
{
    for (size_t i = 0; i < ucs_setting_count; i++) {
        if (ucs_setting_rank(&ucs_setting_table[i], name) >= 0)
            return &ucs_setting_table[i];
    }
    return NULL;
}

/* A process reads its settings many times, and should mention each name once. */
static bool is_first_mention(const char *name)
{
    static uint64_t mentioned[1024];
    static size_t count;
    uint64_t key = ucs_checksum(name, strlen(name));
    size_t i = 0;

    pthread_mutex_lock(&process_lock);
    while (i < count && mentioned[i] != key)
        i++;
    bool is_first = i == count && count < ucs_static_array_size(mentioned);
    if (is_first)
        mentioned[count++] = key;
    pthread_mutex_unlock(&process_lock);
    return is_first;
}

/* `text` is shorter than UCS_SETTING_MAX. */
static bool store(ucs_settings_t *settings, const ucs_setting_t *setting, const char *text)
{
    if (!setting->kind->parse(setting->kind, text, (char *)settings + setting->offset))
        return false;
    if (setting->kind->is_secret && text[0] != '\0')
        text = "(hidden)";
    memcpy(settings->text[setting - ucs_setting_table], text, strlen(text) + 1);
    return true;
}

/* Stores the allowed value that stands in for a refused one with which a job starts on UCX. */
static bool store_nearest(ucs_settings_t *settings, const ucs_setting_t *setting, const char *text,
                          bool may_default)
{
    char repaired[UCS_SETTING_MAX] = "";

    if (setting->kind->repair != NULL)
        setting->kind->repair(setting->kind, text, repaired);
    if (repaired[0] != '\0' && store(settings, setting, repaired))
        return true;
    return may_default && ucs_repair_by_default(setting->name, text) &&
           store(settings, setting, setting->default_value);
}

/* `place` and `name` say where and how the user wrote it. ucp_config_modify has no place: NULL. */
static ucs_status_t assign(ucs_settings_t *settings, const ucs_setting_t *setting,
                           const char *place, const char *name, const char *value)
{
    char copy[UCS_SETTING_MAX], mention[2 * UCS_SETTING_MAX];
    const char *where = place != NULL ? place : "";

    if (snprintf(copy, sizeof(copy), "%s", value) >= (int)sizeof(copy)) {
        ucs_log(UCS_LOG_LEVEL_ERROR, "%sthe value of %s is too long; at most %zu bytes are allowed",
                where, name, sizeof(copy) - 1);
        return UCS_ERR_INVALID_PARAM;
    }

    const char *text = ucs_unquote(copy);
    ucs_parsed_module_dir = settings->module_dir;

    bool is_valid = store(settings, setting, text);
    bool is_repaired = !is_valid && store_nearest(settings, setting, text, place != NULL);
    ucs_parsed_module_dir = "";
    if (is_valid)
        return UCS_OK;
    snprintf(mention, sizeof(mention), "%s='%s'", name, text);
    if (!is_repaired) {
        ucs_log(UCS_LOG_LEVEL_ERROR, "%s%s is not valid; allowed: %s", where, mention,
                setting->kind->allowed);
        return UCS_ERR_INVALID_PARAM;
    }
    if (is_first_mention(mention))
        ucs_log(UCS_LOG_LEVEL_WARN, "%s%s is taken as '%s'; allowed: %s", where, mention,
                settings->text[setting - ucs_setting_table], setting->kind->allowed);
    return UCS_OK;
}

ucs_status_t ucs_settings_set(ucs_settings_t *settings, const char *name, const char *value)
{
    char full_name[128], nearest[UCS_SETTING_MAX];
    bool is_ours = false;

    snprintf(full_name, sizeof(full_name), "UCX_%s", name);
    for (size_t i = 0; i < ucs_setting_count; i++) {
        const ucs_setting_t *setting = &ucs_setting_table[i];

        if (ucs_setting_rank(setting, name) < 0 && !ucs_setting_has_short_name(setting, name))
            continue;
        if (assign(settings, setting, NULL, full_name, value) != UCS_OK)
            return UCS_ERR_INVALID_PARAM;
        is_ours = true;
    }
    if (is_ours)
        return UCS_OK;
    if (ucs_setting_is_ignored(name)) {
        ucs_log(UCS_LOG_LEVEL_INFO, "%s has no effect in Laneway; ignored", full_name);
        return UCS_OK;
    }
    if (ucs_setting_nearest(name, nearest))
        ucs_log(UCS_LOG_LEVEL_ERROR, "%s is not a setting; did you mean %s?", name, nearest);
    else
        ucs_log(UCS_LOG_LEVEL_ERROR,
                "%s is not a setting; give a name from ucx_info -c, without UCX_", name);
    return UCS_ERR_NO_ELEM;
}

const char *ucs_settings_text(const ucs_settings_t *settings, const char *name)
{
    const ucs_setting_t *setting = find_setting(name);

    return setting == NULL ? "" : settings->text[setting - ucs_setting_table];
}

static void set_defaults(ucs_settings_t *settings)
{
    for (size_t i = 0; i < ucs_setting_count; i++)
        store(settings, &ucs_setting_table[i], ucs_setting_table[i].default_value);
}

/* What follows UCX_ or PREFIX_UCX_ in a name, in any case; NULL if it starts with neither. */
static const char *bare_name(const char *name, const char *prefix)
{
    size_t length = strlen(prefix);

    if (length != 0 && strncasecmp(name, prefix, length) == 0 && name[length] == '_')
        name += length + 1;
    return strncasecmp(name, "UCX_", 4) == 0 ? name + 4 : NULL;
}

static bool is_prefixed(const ucs_assignment_t *item)
{
    return strncmp(item->name, "UCX_", 4) != 0;
}

/* As in UCX, a client's prefix decides first, then the rank of the name, and last the place. */
static const ucs_assignment_t *find_winner(const ucs_list_t *list, const char *prefix,
                                           const ucs_setting_t *setting)
{
    const ucs_assignment_t *winner = NULL;
    int best_rank = 0;

    ucs_list_for_each (item, list, const ucs_assignment_t, node) {
        const char *bare = bare_name(item->name, prefix);

        if (bare == NULL || item->undecided || strncmp(bare - 4, "UCX_", 4) != 0)
            continue;

        int rank = ucs_setting_rank(setting, bare);
        if (rank >= 0 &&
            (winner == NULL ||
             (is_prefixed(item) == is_prefixed(winner) ? rank <= best_rank : is_prefixed(item)))) {
            winner = item;
            best_rank = rank;
        }
    }
    return winner;
}

static ucs_status_t take_setting(ucs_settings_t *settings, const ucs_setting_t *setting,
                                 const winners_t winners)
{
    const ucs_assignment_t *item = winners[setting - ucs_setting_table];

    return item == NULL ? UCS_OK : assign(settings, setting, item->place, item->name, item->value);
}

/* Two names of one setting may have different values, of which the user must learn. */
static void report_known(const ucs_assignment_t *item, const ucs_assignment_t *winner,
                         ucs_log_level_t warning)
{
    if (item == winner) {
        if (item->place[0] != '\0' && is_first_mention(item->name))
            ucs_log(UCS_LOG_LEVEL_INFO, "%s%s is taken from here", item->place, item->name);
    } else if (is_prefixed(item) == is_prefixed(winner) && strcmp(item->name, winner->name) != 0 &&
               strcasecmp(item->value, winner->value) != 0 && is_first_mention(item->name)) {
        /* UCX's ucx_info -c, a common start for a file, gives UD other defaults than RC. */
        bool is_usual = item->place[0] != '\0' && strstr(item->name, "UCX_UD_") != NULL;
        ucs_log(is_usual ? UCS_LOG_LEVEL_INFO : warning,
                "%s%s is ignored, because %s%s is the same setting and outranks it", item->place,
                item->name, winner->place, winner->name);
    }
}

static void report_unknown(const ucs_assignment_t *item, const char *bare, ucs_log_level_t warning)
{
    char upper[128], nearest[UCS_SETTING_MAX];

    snprintf(upper, sizeof(upper), "%s", bare);
    for (char *at = upper; *at != '\0'; at++)
        *at = (char)toupper((unsigned char)*at);

    /* Only a prefix stands before the bare name and keeps its own spelling. */
    int prefix_length = bare - item->name > 4 ? (int)(bare - item->name - 4) : 0;
    if (ucs_setting_nearest(upper, nearest))
        ucs_log(warning, "%s%s is not a setting and is ignored; did you mean %.*sUCX_%s?",
                item->place, item->name, prefix_length, item->name, nearest);
    else
        ucs_log(UCS_LOG_LEVEL_INFO, "%s%s is not a setting; ignored", item->place, item->name);
}

/* Says what became of an assignment, unless it is plain to see. */
static void report(const ucs_settings_t *settings, const winners_t winners,
                   const ucs_assignment_t *item, const char *prefix)
{
    ucs_log_level_t warning = settings->warn_unused ? UCS_LOG_LEVEL_WARN : UCS_LOG_LEVEL_INFO;
    const char *bare = bare_name(item->name, prefix);
    bool is_well_formed = bare != NULL && strncmp(bare - 4, "UCX_", 4) == 0;
    bool in_file = item->place[0] != '\0';

    if (bare == NULL && (!in_file || strstr(item->name, "_UCX_") != NULL))
        return;

    const ucs_setting_t *setting = is_well_formed ? find_setting(bare) : NULL;
    if (setting != NULL && !item->undecided) {
        report_known(item, winners[setting - ucs_setting_table], warning);
    } else if ((is_well_formed && strcmp(bare, "CONFIG_DIR") == 0 && !in_file) ||
               !is_first_mention(item->name)) {
        return;
    } else if (setting != NULL) {
        /* UCX ships such sections, so only those that choose devices are worth a warning. */
        bool matters = strcmp(bare, "TLS") == 0 || strcmp(bare, "NET_DEVICES") == 0;
        ucs_log(matters ? warning : UCS_LOG_LEVEL_INFO,
                "%s%s is ignored, because Laneway cannot judge the condition of its section",
                item->place, item->name);
    } else if (is_well_formed && strcmp(bare, "CONFIG_DIR") == 0) {
        ucs_log(warning, "%s%s is ignored in a file; set it in the environment", item->place,
                item->name);
    } else if (is_well_formed && ucs_setting_is_ignored(bare)) {
        ucs_log(UCS_LOG_LEVEL_INFO, "%s%s has no effect in Laneway; ignored", item->place,
                item->name);
    } else {
        report_unknown(item, bare != NULL ? bare : item->name, warning);
    }
}

static ucs_status_t take_all(ucs_settings_t *settings, const ucs_list_t *list, const char *prefix)
{
    const ucs_setting_t *level = find_setting("LOG_LEVEL"), *file = find_setting("LOG_FILE");
    winners_t winners = {NULL};

    for (size_t i = 0; i < ucs_setting_count; i++)
        winners[i] = find_winner(list, prefix, &ucs_setting_table[i]);

    /* The log comes first, because reading the rest writes to it. */
    if (take_setting(settings, level, winners) != UCS_OK ||
        take_setting(settings, file, winners) != UCS_OK)
        return UCS_ERR_INVALID_PARAM;
    pthread_mutex_lock(&process_lock);
    if (!is_applied)
        ucs_log_configure(settings->log_level, settings->log_file);
    pthread_mutex_unlock(&process_lock);

    /* UCX_TLS may name a module. */
    const ucs_setting_t *modules = find_setting("MODULE_DIR");
    ucs_status_t status = take_setting(settings, modules, winners);
    for (size_t i = 0; i < ucs_setting_count; i++) {
        if (&ucs_setting_table[i] != modules &&
            take_setting(settings, &ucs_setting_table[i], winners) != UCS_OK)
            status = UCS_ERR_INVALID_PARAM;
    }
    ucs_list_for_each (item, list, const ucs_assignment_t, node)
        report(settings, winners, item, prefix);
    return status;
}

ucs_status_t ucs_settings_read(ucs_settings_t *settings, const char *prefix, const char *file)
{
    ucs_list_t list;

    ucs_list_init(&list);
    set_defaults(settings);
    ucs_status_t status = ucs_assignments_read(&list, file);
    if (status == UCS_OK)
        status = take_all(settings, &list, prefix == NULL ? "" : prefix);
    ucs_list_for_each_safe (item, &list, ucs_assignment_t, node)
        free(item);
    return status;
}

static void print_comment(FILE *stream, const char *label, const char *text)
{
    int column = fprintf(stream, "#%s", label);

    while (*text != '\0') {
        int length = (int)strcspn(text, " ");

        if (column + length >= 80)
            column = fprintf(stream, "\n#") - 1;
        column += fprintf(stream, " %.*s", length, text);
        text += length + (text[length] == ' ');
    }
    fputc('\n', stream);
}

void ucs_setting_print(const ucs_settings_t *settings, size_t index, FILE *stream,
                       unsigned print_flags)
{
    const ucs_setting_t *setting = &ucs_setting_table[index];
    const char *text = settings->text[index];
    bool commented = (print_flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT) &&
                     strcmp(text, setting->default_value) == 0;

    if (print_flags & UCS_CONFIG_PRINT_DOC) {
        fputc('\n', stream);
        print_comment(stream, "", setting->purpose);
        print_comment(stream, " Allowed:", setting->kind->allowed);
    }
    fprintf(stream, "%sUCX_%s=%s\n", commented ? "# " : "", setting->name, text);
}

void ucs_settings_print(const ucs_settings_t *settings, FILE *stream, const char *title,
                        unsigned print_flags)
{
    if ((print_flags & UCS_CONFIG_PRINT_HEADER) && title != NULL)
        fprintf(stream, "#\n# %s\n#\n", title);
    for (size_t i = 0; (print_flags & UCS_CONFIG_PRINT_CONFIG) && i < ucs_setting_count; i++)
        ucs_setting_print(settings, i, stream, print_flags);
}

static void read_process_settings(void)
{
    ucs_settings_read(&process_settings, NULL, NULL);
}

const ucs_settings_t *ucs_process_settings(void)
{
    pthread_once(&process_once, read_process_settings);
    return &process_settings;
}

static void default_process_settings(void)
{
    set_defaults(&process_settings);
}

/* Writes only what changed, since other threads may be reading. */
static void update(void *field, const void *value, size_t size)
{
    if (memcmp(field, value, size) != 0)
        memcpy(field, value, size);
}

void ucs_settings_apply(const ucs_settings_t *settings)
{
    ucs_settings_t *process = &process_settings;

    pthread_once(&process_once, default_process_settings);
    pthread_mutex_lock(&process_lock);
    update(process->module_dir, settings->module_dir, strlen(settings->module_dir) + 1);
    if (settings->stats_dest.path[0] != '\0')
        update(&process->stats_dest, &settings->stats_dest, sizeof(process->stats_dest));
    ucs_log_configure(settings->log_level, settings->log_file);
    is_applied = true;
    pthread_mutex_unlock(&process_lock);
}
