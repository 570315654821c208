/* Where settings come from: files and the environment, and the names in them that are not ours. */
#ifndef UCS_CONFIG_SOURCES_H
#define UCS_CONFIG_SOURCES_H

#include <ucs/config/table.h>

/* One NAME=value, as the user wrote it. */
typedef struct {
    char *name; /* the start of one allocation that holds all three strings */
    char *value;
    char *place;    /* "FILE:LINE: ", or empty for the environment */
    bool undecided; /* in a section whose condition Laneway cannot judge */
} ucs_assignment_t;

/* In rising order of precedence. */
typedef struct {
    ucs_assignment_t *items;
    size_t count;
    size_t capacity;
} ucs_assignments_t;

/* Collects UCX's usual files, then `file` unless it is NULL, then the environment. */
ucs_status_t ucs_assignments_read(ucs_assignments_t *list, const char *file);
void ucs_assignments_free(ucs_assignments_t *list);

/* Drops spaces and one pair of quotes around the text, in place. */
char *ucs_unquote(char *text);

/* Whether UCX has a setting of this name (without UCX_) that means nothing here. */
bool ucs_setting_is_ignored(const char *name);

/* The setting that a name was probably meant to be, or NULL. */
const char *ucs_setting_nearest(const char *name);

#endif
