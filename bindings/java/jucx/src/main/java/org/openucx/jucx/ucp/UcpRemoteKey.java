package org.openucx.jucx.ucp;

import java.io.Closeable;
import org.laneway.jni.Native;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxNativeStruct;

/** Access to a peer's mapped memory, through the endpoint that unpacked it. */
public class UcpRemoteKey extends UcxNativeStruct implements Closeable {
    private final UcpEndpoint endpoint;
    private final long handle;
    private int operations;
    private boolean closed;

    UcpRemoteKey(UcpEndpoint endpoint, long handle) {
        this.endpoint = endpoint;
        this.handle = handle;
        setNativeId(handle);
    }

    /** Operations that use the key still end as they would have. */
    @Override
    public void close() {
        synchronized (endpoint.engine) {
            closed = true;
            setNativeId(null);
            if (operations == 0) {
                destroy();
            }
        }
    }

    /** Keeps the key for an operation, until {@link #release}. */
    long acquire(UcpEndpoint user) {
        if (user != endpoint) {
            throw new UcxException("The remote key is another endpoint's; unpack it on this one");
        }
        if (closed) {
            throw Checks.closed("remote key");
        }
        operations++;
        return handle;
    }

    void release() {
        if (--operations == 0 && closed) {
            destroy();
        }
    }

    void destroy() {
        if (endpoint.engine.keys.remove(this)) {
            closed = true;
            setNativeId(null);
            Native.keyDestroy(handle);
        }
    }
}
