package org.openucx.jucx.ucp;

/** Flags of UCP's calls, with the names and values that they have in C. */
public class UcpConstants {
    // For UcpMemMapParams.setProtection.
    public static final long UCP_MEM_MAP_PROT_LOCAL_READ = 1;
    public static final long UCP_MEM_MAP_PROT_LOCAL_WRITE = 1 << 1;
    public static final long UCP_MEM_MAP_PROT_REMOTE_READ = 1 << 8;
    public static final long UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9;

    /** A stream receive does not end until its buffer is full. */
    public static final long UCP_STREAM_RECV_FLAG_WAITALL = 1;

    /** The message's bytes have arrived, and the handler may keep them. */
    public static final long UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16;
    /** The message's bytes are still at the sender. */
    public static final long UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17;

    /** Gives the handler an endpoint that leads back to the sender. */
    public static final long UCP_AM_SEND_FLAG_REPLY = 1;
    /** Sends the data with the header, at any size. */
    public static final long UCP_AM_SEND_FLAG_EAGER = 1 << 1;
    /** Lets the receiver fetch the data, at any size. */
    public static final long UCP_AM_SEND_FLAG_RNDV = 1 << 2;

    // For UcpWorker.setAmRecvHandler. Every handler has both, whether it asks or not.
    public static final long UCP_AM_FLAG_WHOLE_MSG = 1;
    public static final long UCP_AM_FLAG_PERSISTENT_DATA = 1 << 1;

    // The rest is set through the parameter classes.
    static final long UCP_PARAM_FIELD_TAG_SENDER_MASK = 1 << 4;
    static final long UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 1 << 6;
    static final long UCP_FEATURE_TAG = 1;
    static final long UCP_FEATURE_RMA = 1 << 1;
    static final long UCP_FEATURE_AMO32 = 1 << 2;
    static final long UCP_FEATURE_AMO64 = 1 << 3;
    static final long UCP_FEATURE_WAKEUP = 1 << 4;
    static final long UCP_FEATURE_STREAM = 1 << 5;
    static final long UCP_FEATURE_AM = 1 << 6;
    static final long UCP_FEATURE_EXPORTED_MEMH = 1 << 7;

    static final long UCP_WORKER_PARAM_FIELD_CPU_MASK = 1 << 1;
    static final long UCP_WORKER_PARAM_FIELD_EVENTS = 1 << 2;
    static final long UCP_WORKER_PARAM_FIELD_USER_DATA = 1 << 3;
    static final long UCP_WORKER_PARAM_FIELD_EVENT_FD = 1 << 4;
    static final long UCP_WORKER_PARAM_FIELD_CLIENT_ID = 1 << 8;
    static final int UCS_CPU_SETSIZE = 1024;
    static final int UCP_WAKEUP_RMA = 1;
    static final int UCP_WAKEUP_AMO = 1 << 1;
    static final int UCP_WAKEUP_TAG_SEND = 1 << 2;
    static final int UCP_WAKEUP_TAG_RECV = 1 << 3;
    static final int UCP_WAKEUP_TX = 1 << 10;
    static final int UCP_WAKEUP_RX = 1 << 11;
    static final int UCP_WAKEUP_EDGE = 1 << 16;

    static final int UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 1 << 1;
    static final int UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2;
    static final int UCP_EP_CLOSE_FLAG_FORCE = 1;
    static final long UCP_AM_SEND_FLAG_COPY_HEADER = 1 << 3;

    static final long UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 1;
    static final long UCP_MEM_MAP_PARAM_FIELD_LENGTH = 1 << 1;
    static final long UCP_MEM_MAP_PARAM_FIELD_FLAGS = 1 << 2;
    static final long UCP_MEM_MAP_PARAM_FIELD_PROT = 1 << 3;
    static final long UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 1 << 4;
    static final long UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 1 << 5;
    static final int UCP_MEM_MAP_NONBLOCK = 1;
    static final int UCP_MEM_MAP_ALLOCATE = 1 << 1;
    static final int UCP_MEM_MAP_FIXED = 1 << 2;
    static final long UCP_MEMH_PACK_FLAG_EXPORT = 1;

    public UcpConstants() {}
}
