/* Contexts, mapped memory, keys, and the helpers that need no worker. */
#include "binding.h"

#include <ucs/stats/counters.h>

JNIEXPORT jstring JNICALL Java_org_laneway_jni_Native_statusText(JNIEnv *env, jclass cls,
                                                                 jint status)
{
    return (*env)->NewStringUTF(env, ucs_status_string((ucs_status_t)status));
}

JNIEXPORT jlong JNICALL Java_org_laneway_jni_Native_bufferAddress(JNIEnv *env, jclass cls,
                                                                  jobject buffer)
{
    return to_handle((*env)->GetDirectBufferAddress(env, buffer));
}

JNIEXPORT jobject JNICALL Java_org_laneway_jni_Native_bufferView(JNIEnv *env, jclass cls,
                                                                 jlong address, jint length)
{
    return (*env)->NewDirectByteBuffer(env, to_pointer(address), length);
}

JNIEXPORT jlong JNICALL Java_org_laneway_jni_Native_readCounter(JNIEnv *env, jclass cls,
                                                                jstring name)
{
    const char *text = (*env)->GetStringUTFChars(env, name, NULL);
    uint64_t value;

    if (text == NULL) {
        return 0;
    }
    value = ucs_counter_read(text);
    (*env)->ReleaseStringUTFChars(env, name, text);
    return (jlong)value;
}

JNIEXPORT jlong JNICALL Java_org_laneway_jni_Native_configRead(JNIEnv *env, jclass cls)
{
    ucp_config_t *config = NULL;
    ucs_status_t status = ucp_config_read(NULL, NULL, &config);

    return handle_or_status(config, status);
}

JNIEXPORT jint JNICALL Java_org_laneway_jni_Native_configModify(JNIEnv *env, jclass cls,
                                                                jlong config, jstring name,
                                                                jstring value)
{
    const char *name_text = (*env)->GetStringUTFChars(env, name, NULL);
    const char *value_text;
    ucs_status_t status = UCS_ERR_NO_MEMORY;

    if (name_text == NULL) {
        return status;
    }
    value_text = (*env)->GetStringUTFChars(env, value, NULL);
    if (value_text != NULL) {
        status = ucp_config_modify(to_pointer(config), name_text, value_text);
        (*env)->ReleaseStringUTFChars(env, value, value_text);
    }
    (*env)->ReleaseStringUTFChars(env, name, name_text);
    return status;
}

JNIEXPORT void JNICALL Java_org_laneway_jni_Native_configRelease(JNIEnv *env, jclass cls,
                                                                 jlong config)
{
    ucp_config_release(to_pointer(config));
}

JNIEXPORT jlong JNICALL Java_org_laneway_jni_Native_contextCreate(JNIEnv *env, jclass cls,
                                                                  jlong config, jlong fields,
                                                                  jlong features,
                                                                  jlong tag_sender_mask,
                                                                  jlong endpoints)
{
    ucp_params_t params = {
        .field_mask = (uint64_t)fields | UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                      UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = (uint64_t)features,
        .request_size = sizeof(event_t),
        .tag_sender_mask = (uint64_t)tag_sender_mask,
        .mt_workers_shared = 1,
        .estimated_num_eps = (size_t)endpoints,
    };
    ucp_context_h context = NULL;
    ucs_status_t status = ucp_init(&params, to_pointer(config), &context);

    return handle_or_status(context, status);
}

JNIEXPORT void JNICALL Java_org_laneway_jni_Native_contextDestroy(JNIEnv *env, jclass cls,
                                                                  jlong context)
{
    ucp_cleanup(to_pointer(context));
}

JNIEXPORT jlong JNICALL Java_org_laneway_jni_Native_contextMemoryTypes(JNIEnv *env, jclass cls,
                                                                       jlong context)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    ucs_status_t status = ucp_context_query(to_pointer(context), &attr);

    return status == UCS_OK ? (jlong)attr.memory_types : status;
}

JNIEXPORT jlong JNICALL Java_org_laneway_jni_Native_memoryMap(
    JNIEnv *env, jclass cls, jlong context, jlong fields, jlong address, jlong length, jint flags,
    jint protection, jint memory_type, jlong exported, jlongArray result)
{
    ucp_mem_map_params_t params = {
        .field_mask = (uint64_t)fields,
        .address = to_pointer(address),
        .length = (size_t)length,
        .flags = (unsigned)flags,
        .prot = (unsigned)protection,
        .memory_type = (ucs_memory_type_t)memory_type,
        .exported_memh_buffer = to_pointer(exported),
    };
    ucp_mem_attr_t attr = {
        .field_mask =
            UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH | UCP_MEM_ATTR_FIELD_MEM_TYPE,
    };
    ucp_mem_h memh;
    ucs_status_t status = ucp_mem_map(to_pointer(context), &params, &memh);

    if (status != UCS_OK) {
        return status;
    }
    status = ucp_mem_query(memh, &attr);
    if (status != UCS_OK) {
        ucp_mem_unmap(to_pointer(context), memh);
        return status;
    }
    jlong values[] = {to_handle(attr.address), (jlong)attr.length, attr.mem_type};
    (*env)->SetLongArrayRegion(env, result, 0, 3, values);
    return to_handle(memh);
}

JNIEXPORT void JNICALL Java_org_laneway_jni_Native_memoryUnmap(JNIEnv *env, jclass cls,
                                                               jlong context, jlong memory)
{
    ucp_mem_unmap(to_pointer(context), to_pointer(memory));
}

JNIEXPORT jbyteArray JNICALL Java_org_laneway_jni_Native_memoryPack(JNIEnv *env, jclass cls,
                                                                    jlong memory, jlong flags,
                                                                    jintArray status_out)
{
    ucp_memh_pack_params_t params = {
        .field_mask = UCP_MEMH_PACK_PARAM_FIELD_FLAGS,
        .flags = (uint64_t)flags,
    };
    ucp_memh_buffer_release_params_t release = {0};
    jbyteArray array;
    void *packed;
    size_t length;
    jint status = ucp_memh_pack(to_pointer(memory), &params, &packed, &length);

    if (status != UCS_OK) {
        (*env)->SetIntArrayRegion(env, status_out, 0, 1, &status);
        return NULL;
    }
    array = to_byte_array(env, packed, length);
    ucp_memh_buffer_release(packed, &release);
    return array;
}

JNIEXPORT jlong JNICALL Java_org_laneway_jni_Native_keyUnpack(JNIEnv *env, jclass cls,
                                                              jlong endpoint, jobject packed)
{
    ucp_rkey_h key = NULL;
    ucs_status_t status =
        ucp_ep_rkey_unpack(to_pointer(endpoint), (*env)->GetDirectBufferAddress(env, packed), &key);

    return handle_or_status(key, status);
}

JNIEXPORT void JNICALL Java_org_laneway_jni_Native_keyDestroy(JNIEnv *env, jclass cls, jlong key)
{
    ucp_rkey_destroy(to_pointer(key));
}
