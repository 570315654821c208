/* UCX's parser of tables of settings, which UCC uses for its own. Its binaries fix the signatures
 * and layouts. Laneway's own settings are in ucs/config, and this header is not installed. */
#ifndef COMPAT_CONFIG_H
#define COMPAT_CONFIG_H

#include <compat/compat.h>

#include <stdio.h>

BEGIN_C_DECLS

/* The operations of a kind of value. `arg` is the kind's own: its help, names, table or elements.
 * Reading and writing return 1 on success, and 0 for a bad text or too little room. */
typedef int ucs_config_read_t(const char *text, void *value, const void *arg);
typedef int ucs_config_write_t(char *text, size_t size, const void *value, const void *arg);
typedef ucs_status_t ucs_config_clone_t(const void *from, void *to, const void *arg);
typedef void ucs_config_release_t(void *value, const void *arg);
typedef void ucs_config_help_t(char *text, size_t size, const void *arg);
typedef void ucs_config_doc_t(ucs_string_buffer_t *text, const void *arg);

typedef struct {
    ucs_config_read_t *read;
    ucs_config_write_t *write;
    ucs_config_clone_t *clone;
    ucs_config_release_t *release;
    ucs_config_help_t *help;
    ucs_config_doc_t *doc;
    const void *arg;
} ucs_config_parser_t;

/* The `arg` of an array or an allow list. */
typedef struct {
    size_t element_size;
    ucs_config_parser_t parser;
} ucs_config_array_t;

/* A table ends with a NULL name. A field without a default is another name for an earlier one. */
typedef struct {
    const char *name; /* for a nested table, the prefix of its fields */
    const char *default_value;
    const char *doc;
    size_t offset;
    ucs_config_parser_t parser;
} ucs_config_field_t;

/* The start of an entry in a client's list of tables. */
typedef struct {
    const char *name;
    const char *prefix; /* or NULL */
    const ucs_config_field_t *table;
} ucs_config_table_entry_t;

/* config_table.c */

/*
 * Reads the defaults, then the environment. With the prefix OMPI_UCC_, UCC_NAME counts too, and
 * less. A field of a nested table answers to its own table's prefix and, with more weight, to those
 * of the tables around it. After an error there is nothing to release.
 */
ucs_status_t ucs_config_parser_fill_opts(void *options, const ucs_config_table_entry_t *entry,
                                         const char *env_prefix, int ignore_errors);

/* `name` may have a table's prefix or not. A bad value leaves the old one. */
ucs_status_t ucs_config_parser_set_value(void *options, const ucs_config_field_t *table,
                                         const char *prefix, const char *name, const char *text);
void ucs_config_parser_release_opts(void *options, const ucs_config_field_t *table);
void ucs_config_parser_print_opts(FILE *stream, const char *title, const void *options,
                                  const ucs_config_field_t *table, const char *table_prefix,
                                  const char *env_prefix, ucs_config_print_flags_t flags,
                                  const char *filter);

/* A nested table's text changes its defaults: "A=1;B=2". */
ucs_config_read_t ucs_config_sscanf_table;
ucs_config_clone_t ucs_config_clone_table;
ucs_config_release_t ucs_config_release_table;
ucs_config_help_t ucs_config_help_table;

/* config_scalars.c. Where a kind has them, "inf" is all ones and "auto" one less. */

ucs_config_read_t ucs_config_sscanf_bool, ucs_config_sscanf_enum, ucs_config_sscanf_memunits,
    ucs_config_sscanf_on_off_auto, ucs_config_sscanf_string, ucs_config_sscanf_ternary,
    ucs_config_sscanf_uint, ucs_config_sscanf_ulong, ucs_config_sscanf_ulunits;
ucs_config_write_t ucs_config_sprintf_bool, ucs_config_sprintf_enum, ucs_config_sprintf_memunits,
    ucs_config_sprintf_on_off_auto, ucs_config_sprintf_string, ucs_config_sprintf_ternary_auto,
    ucs_config_sprintf_uint, ucs_config_sprintf_ulong, ucs_config_sprintf_ulunits;
ucs_config_clone_t ucs_config_clone_int, ucs_config_clone_log_comp, ucs_config_clone_string,
    ucs_config_clone_uint, ucs_config_clone_ulong;
ucs_config_release_t ucs_config_release_nop, ucs_config_release_string;
ucs_config_help_t ucs_config_help_enum, ucs_config_help_generic;
ucs_config_doc_t ucs_config_doc_nop;

ucs_status_t ucs_str_to_memunits(const char *text, void *size);
char *ucs_memunits_to_str(size_t value, char *text, size_t size);
const char *ucs_memunits_range_str(size_t first, size_t last, char *text, size_t size);

/* config_lists.c. Items are separated by commas. An allow list may be "all", or start with '^'. */

#define UCS_CONFIG_ARRAY_MAX 128

extern ucs_config_array_t ucs_config_array_string;
ucs_config_read_t ucs_config_sscanf_allow_list, ucs_config_sscanf_array, ucs_config_sscanf_bitmap;
ucs_config_write_t ucs_config_sprintf_allow_list, ucs_config_sprintf_array,
    ucs_config_sprintf_bitmap;
ucs_config_clone_t ucs_config_clone_allow_list, ucs_config_clone_array;
ucs_config_release_t ucs_config_release_allow_list, ucs_config_release_array;
ucs_config_help_t ucs_config_help_allow_list, ucs_config_help_array, ucs_config_help_bitmap;

END_C_DECLS

#endif
