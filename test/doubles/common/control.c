/* Modes, injected failures, counts, handles and the report of leaks. */
#include "double.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ENTRIES 1024
#define NAME_SIZE 64
#define LEAK_EXIT_STATUS 86

typedef struct {
    char name[NAME_SIZE];
    long count;
    long skip;
    long times;
    unsigned per_thousand;
    bool is_on;
} entry_t;

typedef struct object {
    struct object *next;
    const char *kind; /* NULL once destroyed */
    max_align_t body[];
} object_t;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static entry_t entries[ENTRIES];
static object_t *objects;
static uint64_t random_state = 1;
static int devices[DOUBLE_MAX_DEVICES];
static int device_count;
static bool is_forked;

static entry_t *find_entry(const char *name)
{
    static const char prefix[] = "double_";
    if (strncmp(name, prefix, strlen(prefix)) == 0)
        name += strlen(prefix);
    size_t length = strlen(name);
    if (length > 3 && name[length - 3] == '_' && name[length - 2] == 'v')
        length -= 3;
    double_require(length > 0 && length < NAME_SIZE, "bad name '%s'", name);

    size_t slot = 0;
    for (size_t index = 0; index < length; index++)
        slot = slot * 31 + (unsigned char)name[index];
    for (;; slot++) {
        entry_t *entry = &entries[slot % ENTRIES];
        if (entry->name[0] == '\0')
            memcpy(entry->name, name, length);
        if (strncmp(entry->name, name, length) == 0 && entry->name[length] == '\0')
            return entry;
    }
}

void double_require(bool condition, const char *format, ...)
{
    if (condition)
        return;

    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s double: ", double_vendor);
    vfprintf(stderr, format, arguments);
    fprintf(stderr, "\n");
    va_end(arguments);
    abort();
}

unsigned double_random(unsigned limit)
{
    random_state = random_state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (unsigned)(random_state >> 33) % limit;
}

bool double_mode(const char *mode)
{
    return find_entry(mode)->is_on;
}

bool double_fails(const char *name)
{
    entry_t *entry = find_entry(name);
    bool fails = false;

    if (double_mode("no_failures"))
        return false;
    if (entry->skip > 0) {
        entry->skip--;
    } else if (entry->times != 0) {
        entry->times -= entry->times > 0;
        fails = true;
    } else if (entry->per_thousand > 0) {
        fails = double_random(1000) < entry->per_thousand;
    }
    double_add("failures", fails);
    return fails;
}

void double_add(const char *name, long amount)
{
    find_entry(name)->count += amount;
}

void double_raise(const char *name, long value)
{
    entry_t *entry = find_entry(name);

    entry->count = value > entry->count ? value : entry->count;
}

void double_lock(void)
{
    pthread_mutex_lock(&lock);
}

bool double_enter(const char *function)
{
    pthread_mutex_lock(&lock);
    double_add("calls", 1);
    double_add(function, 1);
    return double_fails(function);
}

void double_leave(const bool *unused)
{
    pthread_mutex_unlock(&lock);
}

int double_device_count(void)
{
    return device_count;
}

int double_physical_device(int ordinal)
{
    return devices[ordinal];
}

int double_ordinal(int physical)
{
    for (int ordinal = 0; ordinal < device_count; ordinal++)
        if (devices[ordinal] == physical)
            return ordinal;
    return -1;
}

bool double_are_peers(int physical, int other)
{
    return physical == other || !double_mode("no_peer_access");
}

void *double_object_create(const char *kind, size_t size)
{
    object_t *object = calloc(1, sizeof(*object) + size);

    double_require(object != NULL, "out of host memory");
    object->kind = kind;
    object->next = objects;
    objects = object;
    double_add(kind, 1);
    return object->body;
}

static object_t *header_of(const void *object)
{
    return (object_t *)((uintptr_t)object - offsetof(object_t, body));
}

bool double_object_is(const void *object, const char *kind)
{
    return object != NULL && header_of(object)->kind != NULL &&
           strcmp(header_of(object)->kind, kind) == 0;
}

void double_object_destroy(void *object)
{
    double_add(header_of(object)->kind, -1);
    header_of(object)->kind = NULL;
}

void *double_object_next(const void *previous, const char *kind)
{
    object_t *object = previous == NULL ? objects : header_of(previous)->next;

    while (object != NULL && !double_object_is(object->body, kind))
        object = object->next;
    return object == NULL ? NULL : object->body;
}

static void set_mode(const char *mode, bool is_on)
{
    pthread_mutex_lock(&lock);
    find_entry(mode)->is_on = is_on;
    pthread_mutex_unlock(&lock);
}

static void fail(const char *call, long skip, long times)
{
    pthread_mutex_lock(&lock);
    find_entry(call)->skip = skip;
    find_entry(call)->times = times;
    pthread_mutex_unlock(&lock);
}

static void fail_randomly(const char *call, unsigned per_thousand)
{
    pthread_mutex_lock(&lock);
    find_entry(call)->per_thousand = per_thousand;
    pthread_mutex_unlock(&lock);
}

static bool is_live_count(const entry_t *entry)
{
    return strncmp(entry->name, "live.", strlen("live.")) == 0;
}

static long count(const char *name)
{
    pthread_mutex_lock(&lock);
    long total = find_entry(name)->count;
    for (size_t slot = 0; strcmp(name, "live") == 0 && slot < ENTRIES; slot++)
        total += is_live_count(&entries[slot]) ? entries[slot].count : 0;
    pthread_mutex_unlock(&lock);
    return total;
}

static void reset_count(const char *name)
{
    pthread_mutex_lock(&lock);
    find_entry(name)->count = 0;
    pthread_mutex_unlock(&lock);
}

const gpu_double_control_t gpu_double_control = {set_mode, fail, fail_randomly, count, reset_count};

static void for_each_word(const char *variable, const char *fallback, void (*use)(const char *))
{
    const char *value = getenv(variable);
    char *words = strdup(value != NULL ? value : fallback);
    char *rest = NULL;

    double_require(words != NULL, "out of host memory");
    for (char *word = strtok_r(words, ",", &rest); word != NULL; word = strtok_r(NULL, ",", &rest))
        use(word);
    free(words);
}

static void use_mode(const char *word)
{
    set_mode(word, true);
}

static void use_failure(const char *word)
{
    fail(word, 0, GPU_DOUBLE_FOREVER);
}

static void use_seed(const char *word)
{
    random_state = strtoull(word, NULL, 0);
}

static void use_device(const char *word)
{
    long physical = strtol(word, NULL, 10);

    double_require(physical >= 0 && physical < DOUBLE_MAX_DEVICES &&
                       device_count < DOUBLE_MAX_DEVICES,
                   "GPU_DOUBLE_DEVICES takes numbers below %d", DOUBLE_MAX_DEVICES);
    devices[device_count++] = (int)physical;
}

static void on_fork(void)
{
    lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    is_forked = true;
    double_after_fork();
}

__attribute__((constructor)) static void start(void)
{
    for_each_word("GPU_DOUBLE_MODES", "", use_mode);
    for_each_word("GPU_DOUBLE_FAIL", "", use_failure);
    for_each_word("GPU_DOUBLE_SEED", "1", use_seed);
    for_each_word("GPU_DOUBLE_DEVICES", "0,1", use_device);
    pthread_atfork(NULL, NULL, on_fork);
}

__attribute__((destructor)) static void report_leaks(void)
{
    if (is_forked || count("live") == 0 || double_mode("quiet_leaks"))
        return;

    for (size_t slot = 0; slot < ENTRIES; slot++) {
        if (is_live_count(&entries[slot]) && entries[slot].count != 0) {
            fprintf(stderr, "%s double: leaked %ld %s\n", double_vendor, entries[slot].count,
                    entries[slot].name + strlen("live."));
        }
    }
    if (double_mode("fatal_leaks"))
        _exit(LEAK_EXIT_STATUS);
}
