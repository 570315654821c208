/* Workers: progress, events, sleep, active-message handlers and operations. */
#include "binding.h"

#include <ucp/base/segments.h>

#include <errno.h>
#include <poll.h>
#include <stdlib.h>

typedef enum {
    OP_TAG_SEND,        /* first: tag */
    OP_TAG_RECEIVE,     /* first, second: tag and mask */
    OP_MESSAGE_RECEIVE, /* first: the probed message */
    OP_STREAM_SEND,
    OP_STREAM_RECEIVE,
    OP_PUT,        /* first, second: remote address and key */
    OP_GET,        /* the same */
    OP_AM_SEND,    /* first, second, third: header, its length, id */
    OP_AM_RECEIVE, /* first: the data's descriptor */
    OP_ENDPOINT_FLUSH,
    OP_WORKER_FLUSH,
    OP_ENDPOINT_CLOSE
} operation_t;

typedef enum {
    LAYOUT_CONTIGUOUS,
    LAYOUT_IOV,
    LAYOUT_SEGMENTS
} layout_t;

JNIEXPORT jlong JNICALL Java_org_laneway_jni_Native_workerCreate(
    JNIEnv *env, jclass cls, jlong context, jlong fields, jint events, jint event_fd,
    jlong user_data, jlong client_id, jlongArray cpus, jobject mailbox, jobject receiver)
{
    ucp_worker_params_t params = {
        .field_mask =
            (uint64_t)fields | UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_FLAGS,
        .thread_mode = UCS_THREAD_MODE_SERIALIZED,
        .events = (unsigned)events,
        .user_data = to_pointer(user_data),
        .event_fd = event_fd,
        .flags = UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK,
        .client_id = (uint64_t)client_id,
    };
    ucs_status_t status = UCS_ERR_NO_MEMORY;
    jmethodID on_message =
        (*env)->GetMethodID(env, (*env)->GetObjectClass(env, receiver), "onMessage", "(IJJJJJJ)I");
    worker_t *worker;

    if (on_message == NULL) {
        return status;
    }
    (*env)->GetLongArrayRegion(env, cpus, 0, (*env)->GetArrayLength(env, cpus),
                               (jlong *)&params.cpu_mask);
    worker = calloc(1, sizeof(*worker));
    if (worker == NULL) {
        return status;
    }
    worker->mailbox = (*env)->GetDirectBufferAddress(env, mailbox);
    worker->tail = &worker->head;
    worker->on_message = on_message;
    (*env)->GetJavaVM(env, &worker->vm);
    worker->receiver = (*env)->NewGlobalRef(env, receiver);
    if (worker->receiver == NULL) {
        goto free_worker;
    }
    status = ucp_worker_create(to_pointer(context), &params, &worker->ucp);
    if (status == UCS_OK) {
        return to_handle(worker);
    }
    (*env)->DeleteGlobalRef(env, worker->receiver);
free_worker:
    free(worker);
    return status;
}

static void take_event(worker_t *worker)
{
    event_t *event = worker->head;

    worker->head = event->next;
    if (worker->head == NULL) {
        worker->tail = &worker->head;
    }
    *worker->mailbox = (mailbox_t){
        .waiting = worker->head != NULL,
        .kind = event->kind,
        .id = event->id,
        .status = event->status,
        .first = event->first,
        .second = event->second,
    };
    if (event->kind == EVENT_COMPLETION) {
        ucp_request_free(event);
    } else {
        free(event);
    }
}

JNIEXPORT void JNICALL Java_org_laneway_jni_Native_takeEvent(JNIEnv *env, jclass cls, jlong handle)
{
    take_event(to_pointer(handle));
}

JNIEXPORT void JNICALL Java_org_laneway_jni_Native_workerDestroy(JNIEnv *env, jclass cls,
                                                                 jlong handle)
{
    worker_t *worker = to_pointer(handle);

    worker->destroying = true;
    while (worker->head != NULL) {
        take_event(worker);
    }
    ucp_worker_destroy(worker->ucp);
    (*env)->DeleteGlobalRef(env, worker->receiver);
    free(worker);
}

JNIEXPORT jint JNICALL Java_org_laneway_jni_Native_progress(JNIEnv *env, jclass cls, jlong handle)
{
    worker_t *worker = to_pointer(handle);

    return (jint)ucp_worker_progress(worker->ucp);
}

JNIEXPORT jbyteArray JNICALL Java_org_laneway_jni_Native_workerAddress(JNIEnv *env, jclass cls,
                                                                       jlong handle)
{
    worker_t *worker = to_pointer(handle);
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    jbyteArray array;

    worker->mailbox->status = ucp_worker_query(worker->ucp, &attr);
    if (worker->mailbox->status != UCS_OK) {
        return NULL;
    }
    array = to_byte_array(env, attr.address, attr.address_length);
    ucp_worker_release_address(worker->ucp, attr.address);
    return array;
}

JNIEXPORT jlong JNICALL Java_org_laneway_jni_Native_workerMaxAmHeader(JNIEnv *env, jclass cls,
                                                                      jlong handle)
{
    worker_t *worker = to_pointer(handle);
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    ucs_status_t status = ucp_worker_query(worker->ucp, &attr);

    return status == UCS_OK ? (jlong)attr.max_am_header : status;
}

JNIEXPORT jint JNICALL Java_org_laneway_jni_Native_workerEventFd(JNIEnv *env, jclass cls,
                                                                 jlong handle)
{
    worker_t *worker = to_pointer(handle);
    int fd = -1;
    ucs_status_t status = ucp_worker_get_efd(worker->ucp, &fd);

    return status == UCS_OK ? fd : status;
}

JNIEXPORT jint JNICALL Java_org_laneway_jni_Native_workerArm(JNIEnv *env, jclass cls, jlong handle)
{
    worker_t *worker = to_pointer(handle);

    return ucp_worker_arm(worker->ucp);
}

JNIEXPORT jint JNICALL Java_org_laneway_jni_Native_workerSignal(JNIEnv *env, jclass cls,
                                                                jlong handle)
{
    worker_t *worker = to_pointer(handle);

    return ucp_worker_signal(worker->ucp);
}

JNIEXPORT jint JNICALL Java_org_laneway_jni_Native_awaitReadable(JNIEnv *env, jclass cls, jint fd)
{
    struct pollfd entry = {.fd = fd, .events = POLLIN};

    while (poll(&entry, 1, -1) < 0) {
        if (errno != EINTR) {
            return UCS_ERR_IO_ERROR;
        }
    }
    return (entry.revents & POLLNVAL) ? UCS_ERR_IO_ERROR : UCS_OK;
}

/* The one callback that enters Java, because the library needs its answer. */
static ucs_status_t on_active_message(void *arg, const void *header, size_t header_length,
                                      void *data, size_t length, const ucp_am_recv_param_t *param)
{
    const route_t *handler = arg;
    worker_t *worker = handler->worker;
    bool has_reply = param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
    JNIEnv *env;
    jint status;

    /* Java catches what handlers throw. An error that escapes that, such as a stack overflow, stays
     * pending for the caller of progress, and no call into Java is allowed until then. */
    if (worker->destroying ||
        (*worker->vm)->GetEnv(worker->vm, (void **)&env, JNI_VERSION_1_8) != JNI_OK ||
        (*env)->ExceptionCheck(env)) {
        return UCS_OK;
    }
    status = (*env)->CallIntMethod(env, worker->receiver, worker->on_message, (jint)handler->id,
                                   to_handle(header), (jlong)header_length, to_handle(data),
                                   (jlong)length, (jlong)param->recv_attr,
                                   has_reply ? to_handle(param->reply_ep) : 0);
    return (*env)->ExceptionCheck(env) ? UCS_OK : (ucs_status_t)status;
}

JNIEXPORT jint JNICALL Java_org_laneway_jni_Native_setHandler(JNIEnv *env, jclass cls, jlong handle,
                                                              jint id, jobject route)
{
    worker_t *worker = to_pointer(handle);
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = (unsigned)id,
        .flags = UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA,
    };

    if (route != NULL) {
        param.cb = on_active_message;
        param.arg = fill_route(env, route, worker, id);
    }
    return ucp_worker_set_am_recv_handler(worker->ucp, &param);
}

JNIEXPORT void JNICALL Java_org_laneway_jni_Native_releaseData(JNIEnv *env, jclass cls,
                                                               jlong handle, jlong data)
{
    worker_t *worker = to_pointer(handle);

    ucp_am_data_release(worker->ucp, to_pointer(data));
}

JNIEXPORT jlong JNICALL Java_org_laneway_jni_Native_probe(JNIEnv *env, jclass cls, jlong handle,
                                                          jlong tag, jlong mask, jboolean remove)
{
    worker_t *worker = to_pointer(handle);
    ucp_tag_recv_info_t info = {0};
    ucp_tag_message_h message =
        ucp_tag_probe_nb(worker->ucp, (ucp_tag_t)tag, (ucp_tag_t)mask, remove, &info);

    worker->mailbox->first = (int64_t)info.length;
    worker->mailbox->second = (int64_t)info.sender_tag;
    return UCS_PTR_IS_ERR(message) ? 0 : to_handle(message);
}

JNIEXPORT void JNICALL Java_org_laneway_jni_Native_cancel(JNIEnv *env, jclass cls, jlong handle,
                                                          jlong request)
{
    worker_t *worker = to_pointer(handle);

    ucp_request_cancel(worker->ucp, to_pointer(request));
}

static void complete(worker_t *worker, event_t *event, ucs_status_t status, size_t length,
                     ucp_tag_t tag)
{
    if (worker->destroying) {
        return;
    }
    event->kind = EVENT_COMPLETION;
    event->status = status;
    event->first = (int64_t)length;
    event->second = (int64_t)tag;
    queue_event(worker, event);
}

static void on_done(void *request, ucs_status_t status, void *worker)
{
    complete(worker, request, status, 0, 0);
}

static void on_received(void *request, ucs_status_t status, size_t length, void *worker)
{
    complete(worker, request, status, status == UCS_OK ? length : 0, 0);
}

static void on_matched(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                       void *worker)
{
    if (status == UCS_OK || status == UCS_ERR_MESSAGE_TRUNCATED) {
        complete(worker, request, status, info->length, info->sender_tag);
    } else {
        complete(worker, request, status, 0, 0);
    }
}

/* Returns a request, or a status with the length and the tag in the mailbox. */
JNIEXPORT jlong JNICALL Java_org_laneway_jni_Native_post(JNIEnv *env, jclass cls, jlong handle,
                                                         jint operation, jlong endpoint,
                                                         jlong address, jlong size, jint layout,
                                                         jlong first, jlong second, jint third,
                                                         jint flags, jint memory_type, jlong memory,
                                                         jint slot)
{
    worker_t *worker = to_pointer(handle);
    ucp_ep_h ep = to_pointer(endpoint);
    void *buffer = to_pointer(address);
    size_t count = (size_t)size;
    ucp_tag_recv_info_t info = {0};
    ucs_status_ptr_t request;
    ucp_request_param_t param = {
        .op_attr_mask =
            UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
            (flags != 0 ? UCP_OP_ATTR_FIELD_FLAGS : 0) |
            (layout != LAYOUT_CONTIGUOUS ? UCP_OP_ATTR_FIELD_DATATYPE : 0) |
            (memory != 0 ? UCP_OP_ATTR_FIELD_MEMH : 0) |
            (memory_type != UCS_MEMORY_TYPE_UNKNOWN ? UCP_OP_ATTR_FIELD_MEMORY_TYPE : 0),
        .flags = (uint32_t)flags,
        .cb.send = on_done,
        .datatype = layout == LAYOUT_IOV ? ucp_dt_make_iov() : UCP_DATATYPE_SEGMENTS,
        .user_data = worker,
        .memory_type = (ucs_memory_type_t)memory_type,
        .memh = to_pointer(memory),
    };

    switch ((operation_t)operation) {
    case OP_TAG_SEND:
        request = ucp_tag_send_nbx(ep, buffer, count, (ucp_tag_t)first, &param);
        break;
    case OP_TAG_RECEIVE:
    case OP_MESSAGE_RECEIVE:
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
        param.recv_info.tag_info = &info;
        param.cb.recv = on_matched;
        request = operation == OP_TAG_RECEIVE
                      ? ucp_tag_recv_nbx(worker->ucp, buffer, count, (ucp_tag_t)first,
                                         (ucp_tag_t)second, &param)
                      : ucp_tag_msg_recv_nbx(worker->ucp, buffer, count, to_pointer(first), &param);
        break;
    case OP_STREAM_SEND:
        request = ucp_stream_send_nbx(ep, buffer, count, &param);
        break;
    case OP_STREAM_RECEIVE:
        param.cb.recv_stream = on_received;
        request = ucp_stream_recv_nbx(ep, buffer, count, &info.length, &param);
        break;
    case OP_PUT:
        request = ucp_put_nbx(ep, buffer, count, (uint64_t)first, to_pointer(second), &param);
        break;
    case OP_GET:
        request = ucp_get_nbx(ep, buffer, count, (uint64_t)first, to_pointer(second), &param);
        break;
    case OP_AM_SEND:
        request = ucp_am_send_nbx(ep, (unsigned)third, to_pointer(first), (size_t)second, buffer,
                                  count, &param);
        break;
    case OP_AM_RECEIVE:
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
        param.recv_info.length = &info.length;
        param.cb.recv_am = on_received;
        request = ucp_am_recv_data_nbx(worker->ucp, to_pointer(first), buffer, count, &param);
        break;
    case OP_ENDPOINT_FLUSH:
        request = ucp_ep_flush_nbx(ep, &param);
        break;
    case OP_WORKER_FLUSH:
        request = ucp_worker_flush_nbx(worker->ucp, &param);
        break;
    case OP_ENDPOINT_CLOSE:
        request = ucp_ep_close_nbx(ep, &param);
        break;
    default:
        return UCS_ERR_INVALID_PARAM;
    }
    if (UCS_PTR_IS_PTR(request)) {
        ((event_t *)request)->id = slot;
    } else {
        worker->mailbox->first = (int64_t)info.length;
        worker->mailbox->second = (int64_t)info.sender_tag;
    }
    return to_handle(request);
}
