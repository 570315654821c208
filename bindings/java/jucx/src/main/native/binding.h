/* What the files of the JNI layer share. Java checks every handle and holds the worker's lock,
 * so nothing here does. */
#ifndef LANEWAY_JAVA_BINDING_H
#define LANEWAY_JAVA_BINDING_H

#include <ucp/api/ucp.h>

#include <jni.h>
#include <stdbool.h>
#include <stdint.h>

/* The values and layouts below are repeated in Native.java. */

typedef enum {
    EVENT_COMPLETION,     /* id: the request's slot; first, second: length and tag */
    EVENT_ENDPOINT_ERROR, /* id: the endpoint's */
    EVENT_CONNECTION      /* id: the listener's; first: the connection request */
} event_kind_t;

/* Memory that Java reads without a call: the result of the last one, and whether events wait. */
typedef struct {
    int64_t waiting;
    int64_t kind;
    int64_t id;
    int64_t status;
    int64_t first;
    int64_t second;
} mailbox_t;

/* Calling into Java costs as much as a short message does, so callbacks only queue an event, which
 * Java takes once the library has returned. A request's event lies in the request's own area. */
typedef struct event {
    struct event *next;
    event_kind_t kind;
    ucs_status_t status;
    int64_t id;
    int64_t first;
    int64_t second;
} event_t;

typedef struct {
    ucp_worker_h ucp;
    mailbox_t *mailbox;
    event_t *head;
    event_t **tail;
    bool destroying; /* requests are being freed, so the queue must not touch them */
    JavaVM *vm;
    jobject receiver; /* a Native.Receiver, for active messages */
    jmethodID on_message;
} worker_t;

/* The argument of a lasting callback: whom in Java it concerns. It lies in a buffer that Java keeps
 * for as long as the callback can run. */
typedef struct {
    worker_t *worker;
    int64_t id;
} route_t;

static inline route_t *fill_route(JNIEnv *env, jobject buffer, worker_t *worker, int64_t id)
{
    route_t *route = (*env)->GetDirectBufferAddress(env, buffer);

    *route = (route_t){.worker = worker, .id = id};
    return route;
}

static inline void *to_pointer(jlong value)
{
    return (void *)(intptr_t)value; /* NOLINT(performance-no-int-to-ptr) */
}

static inline jlong to_handle(const void *pointer)
{
    return (jlong)(intptr_t)pointer;
}

/* A call that makes something returns its handle, or a status, which is negative. */
static inline jlong handle_or_status(const void *pointer, ucs_status_t status)
{
    return status == UCS_OK ? to_handle(pointer) : status;
}

static inline void queue_event(worker_t *worker, event_t *event)
{
    event->next = NULL;
    *worker->tail = event;
    worker->tail = &event->next;
    worker->mailbox->waiting = 1;
}

static inline jbyteArray to_byte_array(JNIEnv *env, const void *bytes, size_t length)
{
    jbyteArray array = (*env)->NewByteArray(env, (jsize)length);

    if (array != NULL) {
        (*env)->SetByteArrayRegion(env, array, 0, (jsize)length, bytes);
    }
    return array;
}

#endif
