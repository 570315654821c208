package org.openucx.jucx.ucp;

import java.net.InetSocketAddress;
import org.laneway.jni.Native;
import org.openucx.jucx.UcxException;
import org.openucx.jucx.UcxNativeStruct;

/** A client that awaits an answer. Closing its listener rejects it. */
public class UcpConnectionRequest extends UcxNativeStruct {
    final UcpListener listener;
    private final long handle;
    private final InetSocketAddress clientAddress;
    private final long clientId;

    UcpConnectionRequest(UcpListener listener, long handle) {
        this.listener = listener;
        this.handle = handle;
        clientAddress =
            SocketAddresses.decode(Native.describeClient(listener.engine.handle, handle));
        clientId = listener.engine.mailbox(Native.MAILBOX_FIRST);
        setNativeId(handle);
    }

    public InetSocketAddress getClientAddress() {
        return clientAddress;
    }

    /** Fails the client's endpoint with {@code UCS_ERR_REJECTED}. */
    public void reject() {
        synchronized (listener.engine) {
            Native.reject(listener.handle, consume());
        }
    }

    /** The id of {@link UcpWorkerParams#setClientId} if the client sent it, and otherwise 0. */
    public long getClientId() {
        return clientId;
    }

    long consume() {
        if (!listener.unanswered.remove(this)) {
            throw new UcxException("The connection request has been answered, or its listener is"
                + " closed; accept or reject a request once");
        }
        setNativeId(null);
        return handle;
    }
}
