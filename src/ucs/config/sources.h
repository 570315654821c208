/* Where settings come from: files and the environment, and the names in them that are not ours. */
#ifndef UCS_CONFIG_SOURCES_H
#define UCS_CONFIG_SOURCES_H

#include <ucs/config/table.h>
#include <ucs/container/list.h>

/* One NAME=value, as the user wrote it. */
typedef struct {
    ucs_list_t node;
    char *value;
    char *place;    /* "FILE:LINE: ", or empty for the environment */
    bool undecided; /* in a section whose condition Laneway cannot judge */
    char name[];    /* the value and the place follow it */
} ucs_assignment_t;

/*
 * Appends those of UCX's usual files, then of `file` unless it is NULL, then of the environment,
 * which is their rising order of precedence. The caller frees each, also after a failure.
 */
ucs_status_t ucs_assignments_read(ucs_list_t *list, const char *file);

/* Turns byte-order marks and unusual spaces, which come with pasted or joined text, into spaces. */
void ucs_blank_invisibles(char *text);

/* Drops spaces and one pair of quotes around the text, in place. */
char *ucs_unquote(char *text);

/* Copies the next item of a list whose separators are commas or spaces. False at the end. */
bool ucs_list_next(const char **list, char item[UCS_SETTING_MAX]);

/* Whether such a list has a word, in any case. */
bool ucs_list_has(const char *list, const char *word);

/* The names below come without UCX_. A pattern is a name, or one with the shell's wildcards. */

/* The precedence of the setting's best name that matches: 0 is the highest, and -1 no match. */
int ucs_setting_rank(const ucs_setting_t *setting, const char *pattern);

/* Whether this is the setting's name without its transport, as AF_PRIO is for TCP_AF_PRIO. */
bool ucs_setting_has_short_name(const ucs_setting_t *setting, const char *name);

/* Whether UCX has such a setting, which has no effect in Laneway. */
bool ucs_setting_is_ignored(const char *pattern);

/* Finds the setting that a name was probably meant to be. */
bool ucs_setting_nearest(const char *name, char nearest[UCS_SETTING_MAX]);

#endif
