package org.openucx.jucx.ucp;

import java.io.Closeable;
import java.io.IOException;
import org.laneway.jni.Native;
import org.openucx.jucx.UcxCallback;
import org.openucx.jucx.UcxException;

/**
 * The data of an active message: either here already, or still at the sender. It ends with its
 * handler, unless that keeps it; then it lasts until it is received or closed.
 */
public class UcpAmData implements Closeable {
    enum State { HELD, RECEIVED, RELEASED }

    private final Engine engine;
    private final long handle;
    private final long length;
    private final long flags;
    State state = State.HELD;
    boolean inHandler = true;

    UcpAmData(Engine engine, long handle, long length, long flags) {
        this.engine = engine;
        this.handle = handle;
        this.length = length;
        this.flags = flags;
    }

    @Override
    public String toString() {
        return "UcpAmData(" + length + " bytes, " + (isDataValid() ? "eager" : "rendezvous") + ")";
    }

    /** Whether the bytes came with the message, so that {@link #getDataAddress} has them. */
    public boolean isDataValid() {
        return (flags & UcpConstants.UCP_AM_RECV_ATTR_FLAG_RNDV) == 0;
    }

    /** Whether the bytes came with the message and may be kept past the handler. */
    public boolean canPersist() {
        return (flags & UcpConstants.UCP_AM_RECV_ATTR_FLAG_DATA) != 0;
    }

    /** The {@code UCP_AM_RECV_ATTR} flags of {@link UcpConstants}. */
    public long getFlags() {
        return flags;
    }

    /** Where the bytes lie, in host memory. */
    public long getDataAddress() {
        if (!isDataValid()) {
            throw new UcxException("The data is still at the sender; fetch it with receive");
        }
        synchronized (engine) {
            checkHeld();
            return handle;
        }
    }

    public long getLength() {
        return length;
    }

    /** For {@link UcpWorker#recvAmDataNonBlocking} and {@link UcpWorker#amDataRelease}. */
    public long getDataHandle() {
        return handle;
    }

    /** Brings all of the data to a host or device address. Nothing is left to close afterwards. */
    public UcpRequest receive(long resultAddress, UcxCallback callback) {
        return receive(resultAddress, length, callback, null);
    }

    /** Gives the bytes back, or tells the sender that they are not wanted. */
    @Override
    public void close() throws IOException {
        release();
    }

    UcpRequest receive(long address, long size, UcxCallback callback, UcpRequestParams params) {
        UcpRequest request = new UcpRequest(Native.OP_AM_RECEIVE, callback).at(address, size)
            .with(params).arguments(handle, 0);
        if (size < length) {
            throw new UcxException("The message has " + length + " bytes, but the buffer only "
                + size + "; receive it into a larger one");
        }
        request.data = this;
        synchronized (engine) {
            checkHeld();
            return engine.post(request);
        }
    }

    void consume() {
        state = State.RECEIVED;
        engine.keptData.remove(handle, this);
    }

    void release() {
        synchronized (engine) {
            if (state == State.HELD) {
                state = State.RELEASED;
                // Inside the handler, its result tells the library.
                if (!inHandler) {
                    engine.keptData.remove(handle, this);
                    Native.releaseData(engine.handle, handle);
                }
            }
        }
    }

    private void checkHeld() {
        if (state != State.HELD) {
            throw new UcxException("The message's data has been received or released. To keep it"
                + " past its handler, return UCS_INPROGRESS from that");
        }
    }
}
