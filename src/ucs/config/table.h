/* The table of settings, and the kinds of value that it uses. */
#ifndef UCS_CONFIG_TABLE_H
#define UCS_CONFIG_TABLE_H

#include <ucs/config/settings.h>

typedef struct ucs_setting_kind ucs_setting_kind_t;

struct ucs_setting_kind {
    /* Leaves the field alone when it returns false. */
    bool (*parse)(const char *text, void *field);
    const char *allowed;
    /*
     * Optional. For text that `parse` refuses and with which UCX starts, writes the nearest allowed
     * value. For other text it writes one that `parse` refuses too, or nothing.
     */
    void (*repair)(const ucs_setting_kind_t *kind, const char *text, char out[UCS_SETTING_MAX]);
    unsigned highest; /* of a bounded number, for `repair`; otherwise 0 */
};

typedef struct {
    const char *name;
    const char *default_value;
    const ucs_setting_kind_t *kind;
    size_t offset;
    const char *purpose;
} ucs_setting_t;

extern const ucs_setting_t ucs_setting_table[];
extern const size_t ucs_setting_count;

extern const ucs_setting_kind_t ucs_kind_text;
/* Its text is kept only in its field. `parse` takes any, so that no message ever quotes one. */
extern const ucs_setting_kind_t ucs_kind_secret;
extern const ucs_setting_kind_t ucs_kind_names;
extern const ucs_setting_kind_t ucs_kind_bool;
extern const ucs_setting_kind_t ucs_kind_size;
extern const ucs_setting_kind_t ucs_kind_size_or_auto;
extern const ucs_setting_kind_t ucs_kind_size_by_distance;
extern const ucs_setting_kind_t ucs_kind_proto_info;
extern const ucs_setting_kind_t ucs_kind_time;
extern const ucs_setting_kind_t ucs_kind_log_level;
/* UCX_MODULE_DIR in the settings that this thread is parsing, where UCX_TLS may name a module. */
extern _Thread_local const char *ucs_parsed_module_dir;

extern const ucs_setting_kind_t ucs_kind_transports;
extern const ucs_setting_kind_t ucs_kind_families;
extern const ucs_setting_kind_t ucs_kind_destination;
extern const ucs_setting_kind_t ucs_kind_bool_or_try;
extern const ucs_setting_kind_t ucs_kind_bool_or_auto;
extern const ucs_setting_kind_t ucs_kind_byte_or_auto;
extern const ucs_setting_kind_t ucs_kind_service_level;
extern const ucs_setting_kind_t ucs_kind_pkey;
extern const ucs_setting_kind_t ucs_kind_retry_count;
extern const ucs_setting_kind_t ucs_kind_mtu;
extern const ucs_setting_kind_t ucs_kind_scheme;
extern const ucs_setting_kind_t ucs_kind_count;
extern const ucs_setting_kind_t ucs_kind_count_or_auto;
extern const ucs_setting_kind_t ucs_kind_window;
extern const ucs_setting_kind_t ucs_kind_domains;
extern const ucs_setting_kind_t ucs_kind_gpu_fragment_size;
extern const ucs_setting_kind_t ucs_kind_fragment_size;
extern const ucs_setting_kind_t ucs_kind_port_range;
extern const ucs_setting_kind_t ucs_kind_cache_count;
extern const ucs_setting_kind_t ucs_kind_cache_size;
extern const ucs_setting_kind_t ucs_kind_log_file;

#endif
