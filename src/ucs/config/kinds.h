/* The kinds of value that settings have, and how each is spelled. */
#ifndef UCS_CONFIG_KINDS_H
#define UCS_CONFIG_KINDS_H

#include <ucs/config/settings.h>

typedef struct ucs_setting_kind ucs_setting_kind_t;

/* Reads text into a setting's field. Leaves the field alone when it returns false. */
typedef bool ucs_parse_t(const ucs_setting_kind_t *kind, const char *text, void *field);

/*
 * For text that `parse` refuses and with which UCX starts, writes the nearest allowed value. For
 * other text it writes one that `parse` refuses too, or nothing. `out` starts empty.
 */
typedef void ucs_repair_t(const ucs_setting_kind_t *kind, const char *text,
                          char out[UCS_SETTING_MAX]);

struct ucs_setting_kind {
    ucs_parse_t *parse;
    const char *allowed;
    ucs_repair_t *repair; /* optional; see repair.h */
    size_t least;
    size_t most;                /* 0 for a size or count without a bound */
    size_t automatic;           /* the value that "auto" stands for; 0 where that is not allowed */
    const char *const *choices; /* for ucs_parse_choice; ends with NULL */
    bool is_secret;             /* its text is kept only in its field */
};

/* Into a size_t, within the kind's bounds. A count is a size without a unit. */
ucs_parse_t ucs_parse_size, ucs_parse_count;

/* Into an unsigned, within the kind's bounds. A number is decimal, or hexadecimal after 0x. */
ucs_parse_t ucs_parse_number;

/* Into an unsigned: the place of the text among the kind's choices. */
ucs_parse_t ucs_parse_choice;

/* Into a bool. ucs_parse_bool does not read its kind. */
ucs_parse_t ucs_parse_bool, ucs_parse_bool_or_try, ucs_parse_proto_info;

/* Into UCS_SETTING_MAX characters. */
ucs_parse_t ucs_parse_text, ucs_parse_names, ucs_parse_log_file;

/* Into the fields that ucs_settings_t describes. */
ucs_parse_t ucs_parse_bool_or_auto, ucs_parse_destination, ucs_parse_families, ucs_parse_mtu,
    ucs_parse_port_range, ucs_parse_size_by_distance, ucs_parse_time, ucs_parse_transports;

/* UCX_MODULE_DIR in the settings that this thread is parsing, where UCX_TLS may name a module. */
extern _Thread_local const char *ucs_parsed_module_dir;

#endif
