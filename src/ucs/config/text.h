/*
 * Text as editors save it and people paste it. The batch files of ucx_perftest follow these rules
 * too, and it also builds against UCX, so this header needs only the C library.
 */
#ifndef UCS_CONFIG_TEXT_H
#define UCS_CONFIG_TEXT_H

#include <stdbool.h>
#include <string.h>

/* Byte-order marks and unusual spaces, which come with pasted or joined text. */
static const char *const ucs_invisibles[] = {"\ufeff", "\u00a0", "\u200b", "\u202f",
                                             "\f",     "\v",     "\x1a",   NULL};

static inline bool ucs_starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* If the text starts with a quote, sets the length of each and returns the closing one. */
static inline const char *ucs_closing_quote(const char *text, size_t *length)
{
    static const char *const quotes[][2] = {
        {"\"", "\""}, {"'", "'"}, {"\u201c", "\u201d"}, {"\u2018", "\u2019"}};

    for (size_t i = 0; i < sizeof(quotes) / sizeof(quotes[0]); i++) {
        if (ucs_starts_with(text, quotes[i][0])) {
            *length = strlen(quotes[i][0]);
            return quotes[i][1];
        }
    }
    return NULL;
}

/* Cuts off the first line in place, whether it ends with LF, CR LF or CR. */
static inline char *ucs_take_line(char **rest)
{
    char *line = *rest, *end = line + strcspn(line, "\r\n");

    *rest = end + (ucs_starts_with(end, "\r\n") ? 2 : *end != '\0');
    *end = '\0';
    return line;
}

#endif
