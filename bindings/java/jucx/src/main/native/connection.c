/* Endpoints, listeners and connection requests. */
#include "binding.h"

#include <netinet/in.h>
#include <stdlib.h>

/* Java passes a socket address as the bytes of its sockaddr. */
static ucs_sock_addr_t read_socket_address(JNIEnv *env, jbyteArray bytes,
                                           struct sockaddr_storage *storage)
{
    jsize length = (*env)->GetArrayLength(env, bytes);

    (*env)->GetByteArrayRegion(env, bytes, 0, length, (jbyte *)storage);
    return (ucs_sock_addr_t){.addr = (struct sockaddr *)storage, .addrlen = (socklen_t)length};
}

static jbyteArray write_socket_address(JNIEnv *env, const struct sockaddr_storage *storage,
                                       ucs_status_t status)
{
    return status == UCS_OK ? to_byte_array(env, storage, sizeof(struct sockaddr_in6)) : NULL;
}

static void notify(const route_t *route, event_kind_t kind, ucs_status_t status, jlong first)
{
    event_t *event = route->worker->destroying ? NULL : malloc(sizeof(*event));

    if (event == NULL) {
        return;
    }
    *event = (event_t){.kind = kind, .status = status, .id = route->id, .first = first};
    queue_event(route->worker, event);
}

static void on_endpoint_error(void *route, ucp_ep_h ep, ucs_status_t status)
{
    notify(route, EVENT_ENDPOINT_ERROR, status, 0);
}

static void on_connection(ucp_conn_request_h request, void *route)
{
    notify(route, EVENT_CONNECTION, UCS_OK, to_handle(request));
}

JNIEXPORT jlong JNICALL Java_org_laneway_jni_Native_endpointCreate(
    JNIEnv *env, jclass cls, jlong handle, jobject address, jbyteArray remote, jbyteArray local,
    jlong request, jint flags, jboolean peer_errors, jstring name, jobject route, jlong id)
{
    worker_t *worker = to_pointer(handle);
    struct sockaddr_storage remote_storage, local_storage;
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
        .flags = (unsigned)flags,
        .err_mode = peer_errors ? UCP_ERR_HANDLING_MODE_PEER : UCP_ERR_HANDLING_MODE_NONE,
    };
    ucp_ep_h ep = NULL;
    ucs_status_t status;

    if (address != NULL) {
        params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
        params.address = (*env)->GetDirectBufferAddress(env, address);
    }
    if (remote != NULL) {
        params.field_mask |= UCP_EP_PARAM_FIELD_SOCK_ADDR;
        params.flags |= UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
        params.sockaddr = read_socket_address(env, remote, &remote_storage);
    }
    if (local != NULL) {
        params.field_mask |= UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR;
        params.local_sockaddr = read_socket_address(env, local, &local_storage);
    }
    if (request != 0) {
        params.field_mask |= UCP_EP_PARAM_FIELD_CONN_REQUEST;
        params.conn_request = to_pointer(request);
    }
    if (route != NULL) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.err_handler.cb = on_endpoint_error;
        params.err_handler.arg = fill_route(env, route, worker, id);
    }
    if (name != NULL) {
        params.field_mask |= UCP_EP_PARAM_FIELD_NAME;
        params.name = (*env)->GetStringUTFChars(env, name, NULL);
        if (params.name == NULL) {
            return UCS_ERR_NO_MEMORY;
        }
    }
    status = ucp_ep_create(worker->ucp, &params, &ep);
    if (name != NULL) {
        (*env)->ReleaseStringUTFChars(env, name, params.name);
    }
    return handle_or_status(ep, status);
}

JNIEXPORT jbyteArray JNICALL Java_org_laneway_jni_Native_endpointAddress(JNIEnv *env, jclass cls,
                                                                         jlong endpoint)
{
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR};
    ucs_status_t status = ucp_ep_query(to_pointer(endpoint), &attr);

    return write_socket_address(env, &attr.local_sockaddr, status);
}

JNIEXPORT jlong JNICALL Java_org_laneway_jni_Native_listenerCreate(JNIEnv *env, jclass cls,
                                                                   jlong handle, jbyteArray address,
                                                                   jobject route, jlong id)
{
    worker_t *worker = to_pointer(handle);
    struct sockaddr_storage storage;
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = read_socket_address(env, address, &storage),
        .conn_handler = {.cb = on_connection, .arg = fill_route(env, route, worker, id)},
    };
    ucp_listener_h listener = NULL;
    ucs_status_t status = ucp_listener_create(worker->ucp, &params, &listener);

    return handle_or_status(listener, status);
}

JNIEXPORT jbyteArray JNICALL Java_org_laneway_jni_Native_listenerAddress(JNIEnv *env, jclass cls,
                                                                         jlong listener)
{
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucs_status_t status = ucp_listener_query(to_pointer(listener), &attr);

    return write_socket_address(env, &attr.sockaddr, status);
}

JNIEXPORT void JNICALL Java_org_laneway_jni_Native_listenerDestroy(JNIEnv *env, jclass cls,
                                                                   jlong listener)
{
    ucp_listener_destroy(to_pointer(listener));
}

JNIEXPORT void JNICALL Java_org_laneway_jni_Native_reject(JNIEnv *env, jclass cls, jlong listener,
                                                          jlong request)
{
    ucp_listener_reject(to_pointer(listener), to_pointer(request));
}

/* Returns the client's address, and leaves its id in the mailbox. */
JNIEXPORT jbyteArray JNICALL Java_org_laneway_jni_Native_describeClient(JNIEnv *env, jclass cls,
                                                                        jlong handle, jlong request)
{
    worker_t *worker = to_pointer(handle);
    ucp_conn_request_attr_t attr = {
        .field_mask =
            UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR | UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID,
    };
    ucs_status_t status = ucp_conn_request_query(to_pointer(request), &attr);

    worker->mailbox->first = (int64_t)attr.client_id;
    return write_socket_address(env, &attr.client_address, status);
}
