/* Making and reading keys. No message here may quote any part of one. */
#include <ucs/tls/key.h>

#include <ucs/config/sources.h>
#include <ucs/log/log.h>
#include <ucs/sys/fd.h>
#include <ucs/sys/file.h>
#include <ucs/tls/tls.h>

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define HOW_TO_MAKE "make a key with: openssl rand -hex 32"
#define QUOTE(number) #number
#define TEXT_OF(number) QUOTE(number)

ucs_status_t ucs_key_generate(ucs_key_t *key)
{
    return getentropy(key, sizeof(*key)) == 0 ? UCS_OK : ucs_report_errno("make a random key");
}

/* These return what is wrong, as the rest of a sentence about the setting, or NULL. */

static const char *read_open_file(int fd, char text[UCS_KEY_MAX_FILE + 1])
{
    struct stat facts;

    if (fstat(fd, &facts) != 0 || !S_ISREG(facts.st_mode))
        return "it is not a regular file";
    if (facts.st_mode & (S_IRGRP | S_IWGRP | S_IROTH | S_IWOTH))
        return "other users can read or change it; run chmod 600 on it";
    if (facts.st_size > UCS_KEY_MAX_FILE)
        return "it is over the limit of " TEXT_OF(UCS_KEY_MAX_FILE) " bytes; " HOW_TO_MAKE;
    if (!ucs_file_read(fd, 0, text, (size_t)facts.st_size))
        return ucs_errno_text(errno);
    text[facts.st_size] = '\0';
    if (strlen(text) != (size_t)facts.st_size)
        return "it is UTF-16 or binary; save it as ASCII, or " HOW_TO_MAKE;
    return NULL;
}

static const char *read_file(const char *path, char text[UCS_KEY_MAX_FILE + 1])
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);

    if (fd < 0)
        return ucs_errno_text(errno);

    const char *fault = read_open_file(fd, text);
    close(fd);
    return fault;
}

/* Editors add marks and line ends, and base64 wraps its lines, so no kind of space counts. */
static const char *parse(char *text, ucs_key_t *key)
{
    size_t length = 0;

    ucs_blank_invisibles(text);
    for (const char *at = ucs_unquote(text); *at != '\0'; at++) {
        if (strchr(" \t\r\n", *at) != NULL)
            continue;
        if (*at < '!' || *at > '~')
            return "it is binary, or has characters outside ASCII; " HOW_TO_MAKE;
        text[length++] = *at;
    }
    if (length < UCS_KEY_MIN_TEXT)
        return "it has fewer than " TEXT_OF(UCS_KEY_MIN_TEXT) " characters; " HOW_TO_MAKE;
    return ucs_tls_derive_key(text, length, key) ? NULL : "OpenSSL offers no SHA-256";
}

ucs_status_t ucs_key_read(const ucs_settings_t *settings, ucs_key_t *key)
{
    bool is_in_file = settings->key[0] == '\0';
    char text[UCS_KEY_MAX_FILE + 1];

    if (is_in_file && settings->key_file[0] == '\0')
        return UCS_ERR_NO_ELEM;
    memcpy(text, settings->key, sizeof(settings->key));

    const char *fault = is_in_file ? read_file(settings->key_file, text) : NULL;
    if (fault == NULL)
        fault = parse(text, key);
    explicit_bzero(text, sizeof(text));
    if (fault == NULL)
        return UCS_OK;
    if (is_in_file)
        ucs_log(UCS_LOG_LEVEL_ERROR, "cannot use UCX_KEY_FILE=%s: %s", settings->key_file, fault);
    else
        ucs_log(UCS_LOG_LEVEL_ERROR, "cannot use UCX_KEY: %s", fault);
    return UCS_ERR_INVALID_PARAM;
}
