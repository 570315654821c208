/* The kinds of list in a client's table of settings: arrays, allow lists and sets of names. */
#include <compat/config.h>
#include <ucs/config/sources.h>

#include <stdlib.h>
#include <string.h>

typedef UCS_CONFIG_ARRAY_FIELD(char, elements) array_t;

ucs_config_array_t ucs_config_array_string = {
    sizeof(char *),
    {ucs_config_sscanf_string, ucs_config_sprintf_string, ucs_config_clone_string,
     ucs_config_release_string, ucs_config_help_generic, ucs_config_doc_nop, "string"}};

static void *element_at(const array_t *array, const ucs_config_array_t *kind, unsigned index)
{
    return array->elements + index * kind->element_size;
}

int ucs_config_sscanf_array(const char *text, void *value, const void *arg)
{
    const ucs_config_array_t *kind = arg;
    array_t array = {.elements = calloc(UCS_CONFIG_ARRAY_MAX, kind->element_size)};
    char *copy = strdup(text), *rest = copy;
    bool ok = array.elements != NULL && copy != NULL;

    for (char *item; ok && (item = strsep(&rest, ",")) != NULL;) {
        if (*(item = ucs_unquote(item)) == '\0')
            continue;
        ok = array.count < UCS_CONFIG_ARRAY_MAX &&
             kind->parser.read(item, element_at(&array, kind, array.count), kind->parser.arg);
        array.count += ok;
    }
    free(copy);
    if (ok)
        *(array_t *)value = array;
    else
        ucs_config_release_array(&array, arg);
    return ok;
}

int ucs_config_sprintf_array(char *text, size_t size, const void *value, const void *arg)
{
    const ucs_config_array_t *kind = arg;
    const array_t *array = value;
    bool ok = snprintf(text, size, "%s", "") == 0 && size > 0;

    for (unsigned i = 0; ok && i < array->count; i++) {
        size_t used = strlen(text);

        used += (size_t)snprintf(text + used, size - used, "%s", i > 0 ? "," : "");
        ok = used < size && kind->parser.write(text + used, size - used, element_at(array, kind, i),
                                               kind->parser.arg);
    }
    return ok;
}

ucs_status_t ucs_config_clone_array(const void *from, void *to, const void *arg)
{
    const ucs_config_array_t *kind = arg;
    const array_t *source = from;
    array_t copy = {.elements = calloc(source->count + 1, kind->element_size)};
    ucs_status_t status = copy.elements != NULL ? UCS_OK : UCS_ERR_NO_MEMORY;

    while (status == UCS_OK && copy.count < source->count) {
        status = kind->parser.clone(element_at(source, kind, copy.count),
                                    element_at(&copy, kind, copy.count), kind->parser.arg);
        copy.count += status == UCS_OK;
    }
    if (status == UCS_OK)
        *(array_t *)to = copy;
    else
        ucs_config_release_array(&copy, arg);
    return status;
}

void ucs_config_release_array(void *value, const void *arg)
{
    const ucs_config_array_t *kind = arg;
    array_t *array = value;

    for (unsigned i = 0; i < array->count; i++)
        kind->parser.release(element_at(array, kind, i), kind->parser.arg);
    free(array->elements);
}

static void describe_list(char *text, size_t size, const char *how, ucs_config_help_t *help_item,
                          const void *arg)
{
    size_t used = (size_t)snprintf(text, size, "comma-separated list%s of: ", how);

    if (used < size)
        help_item(text + used, size - used, arg);
}

void ucs_config_help_array(char *text, size_t size, const void *arg)
{
    const ucs_config_array_t *kind = arg;

    describe_list(text, size, "", kind->parser.help, kind->parser.arg);
}

int ucs_config_sscanf_allow_list(const char *text, void *value, const void *arg)
{
    ucs_config_allow_list_t list = {.mode = *text == '^' ? UCS_CONFIG_ALLOW_LIST_NEGATE
                                                         : UCS_CONFIG_ALLOW_LIST_ALLOW};

    if (!ucs_config_sscanf_array(text + (*text == '^'), &list.array, arg))
        return 0;
    if (list.array.count > 0 && strcmp(list.array.names[0], "all") == 0) {
        bool is_alone = list.array.count == 1;

        ucs_config_release_array(&list.array, arg);
        if (!is_alone)
            return 0;
        list = (ucs_config_allow_list_t){.mode = UCS_CONFIG_ALLOW_LIST_ALLOW_ALL};
    }
    *(ucs_config_allow_list_t *)value = list;
    return 1;
}

int ucs_config_sprintf_allow_list(char *text, size_t size, const void *value, const void *arg)
{
    static const char *const starts[] = {[UCS_CONFIG_ALLOW_LIST_ALLOW_ALL] = "all",
                                         [UCS_CONFIG_ALLOW_LIST_ALLOW] = "",
                                         [UCS_CONFIG_ALLOW_LIST_NEGATE] = "^"};
    const ucs_config_allow_list_t *list = value;
    size_t used = (size_t)snprintf(text, size, "%s", starts[list->mode]);

    return used < size && ucs_config_sprintf_array(text + used, size - used, &list->array, arg);
}

ucs_status_t ucs_config_clone_allow_list(const void *from, void *to, const void *arg)
{
    ((ucs_config_allow_list_t *)to)->mode = ((const ucs_config_allow_list_t *)from)->mode;
    return ucs_config_clone_array(from, to, arg);
}

void ucs_config_release_allow_list(void *value, const void *arg)
{
    ucs_config_release_array(&((ucs_config_allow_list_t *)value)->array, arg);
}

void ucs_config_help_allow_list(char *text, size_t size, const void *arg)
{
    const ucs_config_array_t *kind = arg;

    describe_list(text, size, " (or \"all\", or '^' and those to leave out)", kind->parser.help,
                  kind->parser.arg);
}

/* `arg` is a list of names that ends with NULL, and the value has a bit for each. */
int ucs_config_sscanf_bitmap(const char *text, void *value, const void *arg)
{
    const ucs_config_array_t kind = {
        sizeof(unsigned),
        {.read = ucs_config_sscanf_enum, .release = ucs_config_release_nop, .arg = arg}};
    array_t chosen;

    if (!ucs_config_sscanf_array(text, &chosen, &kind))
        return 0;
    *(unsigned *)value = 0;
    for (unsigned i = 0; i < chosen.count; i++)
        *(unsigned *)value |= 1u << *(unsigned *)element_at(&chosen, &kind, i);
    ucs_config_release_array(&chosen, &kind);
    return 1;
}

int ucs_config_sprintf_bitmap(char *text, size_t size, const void *value, const void *arg)
{
    const char *const *names = arg;
    const char *chosen[sizeof(unsigned) * 8];
    array_t array = {.elements = (char *)chosen};

    for (unsigned i = 0; i < ucs_static_array_size(chosen) && names[i] != NULL; i++) {
        if (*(const unsigned *)value & 1u << i)
            chosen[array.count++] = names[i];
    }
    return ucs_config_sprintf_array(text, size, &array, &ucs_config_array_string);
}

void ucs_config_help_bitmap(char *text, size_t size, const void *arg)
{
    describe_list(text, size, "", ucs_config_help_enum, arg);
}
