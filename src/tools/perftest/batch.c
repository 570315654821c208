/* Reads a batch file into lines of words, however an editor saved it. */
#include "batch.h"

#include "../../ucs/config/text.h"
#include "fail.h"

#include <iconv.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_FILE_SIZE = 1 << 20,
    MAX_WORDS = 256
};

/* Notepad and PowerShell write UTF-16 with a byte-order mark. */
static char *from_utf16(char *data, size_t *length)
{
    size_t room = 2 * *length, left = *length;
    char *text = perf_allocate(room + 1, 1), *in = data, *out = text;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");

    if ((intptr_t)converter == -1 || iconv(converter, &in, &left, &out, &room) == (size_t)-1) {
        perf_fail("cannot read this as UTF-16: save it as UTF-8");
    }
    iconv_close(converter);
    free(data);
    *length = out - text;
    return text;
}

static char *read_text(const char *path)
{
    char *text = perf_allocate(MAX_FILE_SIZE + 2, 1);
    FILE *file = fopen(path, "rb");
    size_t length = file != NULL ? fread(text, 1, MAX_FILE_SIZE + 1, file) : 0;

    if (file == NULL || ferror(file)) {
        perf_fail("cannot read the batch file %s: %m", path);
    }
    fclose(file);
    if (length > MAX_FILE_SIZE) {
        perf_fail("the batch file %s is over the limit of 1 MiB: split it", path);
    }
    perf_set_location(path, 1);
    if (ucs_starts_with(text, "\xff\xfe") || ucs_starts_with(text, "\xfe\xff")) {
        text = from_utf16(text, &length);
    }
    if (strlen(text) != length) {
        perf_fail("this is not a text file: save it as UTF-8");
    }
    return text;
}

static size_t space_length(const char *text)
{
    for (const char *const *invisible = ucs_invisibles; *invisible != NULL; invisible++) {
        if (ucs_starts_with(text, *invisible)) {
            return strlen(*invisible);
        }
    }
    return *text == ' ' || *text == '\t';
}

static char *skip_spaces(char *text)
{
    while (space_length(text) != 0) {
        text += space_length(text);
    }
    return text;
}

/* Returns the next word as a new string, without its quotes. */
static char *take_word(char **rest)
{
    size_t quote_length = 0;
    const char *quote = ucs_closing_quote(*rest, &quote_length);
    char *start = *rest + quote_length;
    char *end = quote != NULL ? strstr(start, quote) : start;

    if (end == NULL) {
        perf_fail("a quote is not closed");
    }
    while (quote == NULL && *end != '\0' && space_length(end) == 0) {
        end++;
    }
    *rest = end + quote_length;
    return memcpy(perf_allocate(end - start + 1, 1), start, end - start);
}

static bool is_comment(const char *text)
{
    return *text == '\0' || *text == '#' || *text == ';';
}

static bool is_section(char *text)
{
    char *end = strchr(text, ']');

    return *text == '[' && end != NULL && is_comment(skip_spaces(end + 1));
}

static void add_line(perf_batch_t *batch, char *text, unsigned number)
{
    char *words[MAX_WORDS];
    perf_batch_line_t *line;
    int count = 0;

    text = skip_spaces(text);
    if (is_comment(text) || is_section(text)) {
        return;
    }
    if (*text == '-') {
        perf_fail("the line starts with an option: put a name for the test before it");
    }
    for (; !is_comment(text); text = skip_spaces(text)) {
        if (count == MAX_WORDS) {
            perf_fail("the line has more than %d words", MAX_WORDS);
        }
        words[count++] = take_word(&text);
    }
    line = &batch->lines[batch->count++];
    *line = (perf_batch_line_t){perf_allocate(count + 1, sizeof(char *)), count, number};
    memcpy(line->words, words, count * sizeof(char *));
}

perf_batch_t perf_batch_read(const char *path)
{
    char *text = read_text(path);
    /* A line that counts takes at least two bytes, apart from the last. */
    perf_batch_t batch = {perf_allocate(strlen(text) / 2 + 1, sizeof(perf_batch_line_t)), 0};
    char *rest = text;

    for (unsigned number = 1; *rest != '\0'; number++) {
        perf_set_location(path, number);
        add_line(&batch, ucs_take_line(&rest), number);
    }
    perf_set_location(NULL, 0);
    free(text);
    if (batch.count == 0) {
        perf_fail("the batch file %s has no tests: write lines such as 'small -t tag_lat'", path);
    }
    return batch;
}
