/* Strings for the tools' JSON output. */
#ifndef TOOLS_JSON_H
#define TOOLS_JSON_H

#include <stdio.h>

/* The length of the well-formed UTF-8 sequence of two bytes or more at text, or 0. */
static inline int tools_utf8_length(const unsigned char *text)
{
    int length = *text < 0xc2 ? 0 : *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : *text < 0xf5 ? 4 : 0;
    /* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
    unsigned low = *text == 0xe0 ? 0xa0 : *text == 0xf0 ? 0x90 : 0x80;
    unsigned high = *text == 0xed ? 0x9f : *text == 0xf4 ? 0x8f : 0xbf;

    for (int i = 1; i < length; i++, low = 0x80, high = 0xbf) {
        if (text[i] < low || text[i] > high) {
            return 0;
        }
    }
    return length;
}

/* A byte that is not UTF-8 is taken for Latin-1, so the output is always valid. */
static inline void tools_print_json_string(const char *string)
{
    putchar('"');
    for (const unsigned char *text = (const unsigned char *)string; *text != '\0'; text++) {
        int length = tools_utf8_length(text);

        if (length != 0) {
            fwrite(text, 1, length, stdout);
            text += length - 1;
        } else if (*text == '"' || *text == '\\') {
            printf("\\%c", *text);
        } else if (*text < ' ' || *text > '~') {
            printf("\\u%04x", *text);
        } else {
            putchar(*text);
        }
    }
    putchar('"');
}

/* Prints `before`, then "name": "value". */
static inline void tools_print_json_member(const char *before, const char *name, const char *value)
{
    printf("%s\"%s\": ", before, name);
    tools_print_json_string(value);
}

#endif
