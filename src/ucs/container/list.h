/* Circular doubly linked lists, whose nodes are fields of the things listed. */
#ifndef UCS_CONTAINER_LIST_H
#define UCS_CONTAINER_LIST_H

#include <ucs/sys/compiler_def.h>

#include <stdbool.h>

typedef struct ucs_list {
    struct ucs_list *next;
    struct ucs_list *previous;
} ucs_list_t;

static inline void ucs_list_init(ucs_list_t *list)
{
    list->next = list;
    list->previous = list;
}

static inline void ucs_list_init_each(ucs_list_t *const *lists)
{
    for (; *lists != NULL; lists++)
        ucs_list_init(*lists);
}

#define ucs_list_init_all(...) ucs_list_init_each((ucs_list_t *[]){__VA_ARGS__, NULL})

/* Also true of a node that was initialised or detached, and is on no list. */
static inline bool ucs_list_is_empty(const ucs_list_t *list)
{
    return list->next == list;
}

static inline void ucs_list_append(ucs_list_t *list, ucs_list_t *node)
{
    ucs_list_t *last = list->previous;

    node->next = list;
    node->previous = last;
    last->next = node;
    list->previous = node;
}

/* Appends a node that was initialised or detached, and does nothing to one that is on a list. */
static inline void ucs_list_enlist(ucs_list_t *list, ucs_list_t *node)
{
    if (ucs_list_is_empty(node))
        ucs_list_append(list, node);
}

static inline void ucs_list_remove(ucs_list_t *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
}

/* Removes a node so that it can be tested, and removed again. */
static inline void ucs_list_detach(ucs_list_t *node)
{
    ucs_list_remove(node);
    ucs_list_init(node);
}

/* Moves a node to the end of a list, from the one that it is on or from being detached. */
static inline void ucs_list_move(ucs_list_t *list, ucs_list_t *node)
{
    ucs_list_remove(node);
    ucs_list_append(list, node);
}

/* Detaches and returns the first node of a list that is not empty. */
static inline ucs_list_t *ucs_list_pop(ucs_list_t *list)
{
    ucs_list_t *first = list->next;

    list->next = first->next;
    first->next->previous = list;
    ucs_list_init(first);
    return first;
}

/* Moves every node of `from` to the end of `list`. */
static inline void ucs_list_move_all(ucs_list_t *list, ucs_list_t *from)
{
    if (ucs_list_is_empty(from))
        return;
    from->next->previous = list->previous;
    list->previous->next = from->next;
    from->previous->next = list;
    list->previous = from->previous;
    ucs_list_init(from);
}

/* Initialises `list` with every node of `from`, so that a loop does not meet those added later. */
static inline void ucs_list_take_all(ucs_list_t *list, ucs_list_t *from)
{
    ucs_list_init(list);
    ucs_list_move_all(list, from);
}

/* The item that holds a node, or NULL where the node is the list's own head. */
static inline void *ucs_list_item(const ucs_list_t *list, ucs_list_t *node, size_t offset)
{
    char *item = (char *)node - offset;

    if (node == list)
        return NULL;
    if (item == NULL)
        __builtin_unreachable(); /* spares callers a second test */
    return item;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): types and declared names cannot take them */
#define ucs_list_first(list, type, field) \
    ((type *)ucs_list_item(list, (list)->next, offsetof(type, field)))

#define ucs_list_last(list, type, field) \
    ((type *)ucs_list_item(list, (list)->previous, offsetof(type, field)))

#define ucs_list_after(list, item, type, field) \
    ((type *)ucs_list_item(list, (item)->field.next, offsetof(type, field)))

#define ucs_list_for_each(item, list, type, field)                     \
    for (type *item = ucs_list_first(list, type, field); item != NULL; \
         item = ucs_list_after(list, item, type, field))

/* The body may remove or free the current item, but no other. */
#define ucs_list_for_each_safe(item, list, type, field)                                 \
    for (type *item = ucs_list_first(list, type, field), *item##_next;                  \
         item != NULL && (item##_next = ucs_list_after(list, item, type, field), true); \
         item = item##_next)
/* Detaches the first item until none is left. The body may add, remove or free any. */
#define ucs_list_drain(item, list, type, field) \
    for (type * item;                           \
         (item = ucs_list_first(list, type, field)) != NULL && (ucs_list_pop(list), true);)

/* NOLINTEND(bugprone-macro-parentheses) */

#endif
